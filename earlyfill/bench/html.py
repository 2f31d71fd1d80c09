"""A report as one HTML page that needs no other file."""

import io
from collections.abc import Callable
from html import escape

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter

from .summary import Report
from .table import rows

_WAITS = {"first_text_ms": "First text", "first_60_chars_ms": "First 60 characters"}
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
svg { width: 100%; height: auto }
table { border-collapse: collapse; display: block; overflow-x: auto }
th, td { padding: .2rem .6rem; text-align: right; border-bottom: 1px solid #ddd }
td { font-variant-numeric: tabular-nums; white-space: nowrap }
tr > :first-child { text-align: left }
"""


def page(report: Report) -> str:
    headings, *body = rows(report)
    table = _row("th", headings) + "".join(_row("td", row) for row in body)
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>earlyfill bench</title>
<style>{_STYLE}</style>
<h1>The wait after a submit</h1>
<p>{escape(report.model)} on {escape(report.traces)}, replayed in real time.
<h2>Every wait</h2>
<p>The share of messages that waited no longer than this. Further left is better.
{_chart(report, _plot_waits)}
<h2>The wait against the cost</h2>
<p>Each dot is a median, and its line reaches up to the 90th percentile. Lower left is better.
{_chart(report, _plot_cost)}
<h2>Figures</h2>
<table>{table}</table>
</html>
"""


def _row(tag: str, cells: list[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>\n"


def _chart(report: Report, plot: Callable[[Axes, Report, str], None]) -> str:
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    for axes, (wait, title) in zip(figure.subplots(1, 2), _WAITS.items(), strict=True):
        plot(axes, report, wait)
        axes.set_title(title)
        axes.grid(alpha=0.3)
        for axis in (axes.xaxis, axes.yaxis):
            if axis.get_scale() == "log":
                axis.set_major_locator(LogLocator(subs=(1, 3)))
                axis.set_major_formatter("{x:g}")
                axis.set_minor_formatter(NullFormatter())
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    svg = io.StringIO()
    with mpl.rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg, format="svg")
    return svg.getvalue()[svg.getvalue().index("<svg") :]


def _plot_waits(axes: Axes, report: Report, wait: str) -> None:
    for name, summary in report.modes.items():
        axes.ecdf([getattr(turn, wait) for turn in summary.turns], label=name)
    axes.set(xscale="log", xlabel="wait, ms")
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _plot_cost(axes: Axes, report: Report, wait: str) -> None:
    has_cpu = all(summary.cpu_seconds is not None for summary in report.modes.values())
    for name, summary in report.modes.items():
        total = summary.cpu_seconds if has_cpu else summary.speculative_tokens
        cost, waits = (total or 0) / len(summary.turns), getattr(summary, wait)
        axes.errorbar(cost, waits.p50, [[0], [waits.p90 - waits.p50]], fmt="o", label=name)
    unit = "server CPU seconds" if has_cpu else "speculative tokens"
    axes.set(yscale="log", ylabel="wait, ms", xlabel=f"{unit} for each message")
    axes.set_xlim(0, axes.get_xlim()[1] * 1.05)
