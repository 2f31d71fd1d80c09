"""This module renders a report as one HTML page that needs no other file."""

import io
from collections.abc import Callable, Sequence
from functools import partial
from html import escape

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import (
    FixedLocator,
    Locator,
    LogLocator,
    MaxNLocator,
    NullFormatter,
    PercentFormatter,
)

from .summary import Report
from .table import change, conditions, ratio, requests_each, rows

_WAITS = {"first_text_ms": "First text", "first_60_chars_ms": "First 60 characters"}
_COLOURS = {"off": "#a8500a", "prefill": "#2b5fc4", "draft": "#0b6b5d"}  # as in the demo
_OTHER_COLOURS, _MOST_TICKS = ["#8e44ad", "#c2185b", "#5a636b", "#9a8700", "#111111"], 4
_TERMS = {
    "off, prefill, draft": "The modes. With off, nothing is done before the submit, and the engine "
    "keeps its own cache. With prefill, the text is computed into the cache as it is typed. With "
    "draft, the reply is begun too.",
    "First text, first 60 characters": "The time from the submit until so much of the reply has "
    "reached the client. Sixty characters are about a line.",
    "p50, p90, p95": "The wait that 50, 90 or 95 of every 100 messages stay within. p50 is the "
    "median.",
    "Extra requests": "Warm-ups and discarded drafts. A hosted service bills each one's prompt.",
    "CPU time": "The server's processor time, from the first key to the end of the reply.",
    "Speculative and wasted tokens": "Tokens that were computed before the submit, and those of "
    "them that the reply didn't use.",
    "Adopted": "A draft is adopted whole if it becomes the reply, and in part if a draft for "
    "slightly other text has supplied some of its tokens.",
}
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
svg { width: 100%; height: auto }
table { border-collapse: collapse; display: block; overflow-x: auto }
th, td { padding: .2rem .6rem; text-align: right; border-bottom: 1px solid #ddd }
td { font-variant-numeric: tabular-nums; white-space: nowrap }
tr > :first-child { text-align: left }
dt { font-weight: 600 }
"""


def page(reports: Sequence[Report]) -> str:
    """Render the page from one report for each number of typists, given with the fewest first."""
    crowds = f"""<h2>The wait against the number of typists</h2>
<p>Solid lines are medians, and dashed ones the 95th percentile.
{_chart(partial(_plot_crowds, reports))}"""
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>earlyfill bench</title>
<style>{_STYLE}</style>
<h1>The wait after a submit</h1>
<p>{escape(reports[0].model)} on {escape(reports[0].traces)}{conditions(reports[0])},
replayed in real time.
{crowds if len(reports) > 1 else ""}
{"".join(map(_section, reports))}
<h2>Terms</h2>
<dl>{"".join(f"<dt>{term}<dd>{meaning}" for term, meaning in _TERMS.items())}</dl>
</html>
"""


def _section(report: Report) -> str:
    headings, *body = rows(report)
    table = _row("th", headings) + "".join(_row("td", row) for row in body)
    return f"""<h2>{"One typist" if report.users == 1 else f"{report.users} typists"}</h2>
<ul>{_summary(report)}</ul>
<h3>Every wait</h3>
<p>The share of messages that waited no longer than this. Further left is better.
{_chart(partial(_plot_waits, report))}
<h3>The wait against the cost</h3>
<p>Each dot is a median, and its line reaches up to the 90th percentile. Lower left is better.
{_chart(partial(_plot_cost, report))}
<h3>Figures</h3>
<table>{table}</table>
"""


def _summary(report: Report) -> str:
    (first, baseline), *others = report.modes.items()
    before, count = baseline.first_text_ms.p50, len(baseline.turns)
    lines = [f"With {first}, the first text came after {before:,.1f} ms, as the median of {count}."]
    for name, each in others:
        cost = f"{ratio(each.cpu_seconds, baseline.cpu_seconds)} the CPU time"
        if each.cpu_seconds is None:
            cost = "an unknown amount, since /metrics couldn't be read"
        elif not report.has_cpu_time:
            cost = f"{requests_each(each) or 0:.1f} extra requests for each message"
        lines.append(
            f"With {name}, it came after {each.first_text_ms.p50:,.1f} ms, which is "
            f"{change(before, each.first_text_ms.p50)}. That cost {cost}, and "
            f"{each.same_replies} of {count} replies were the same."
        )
    return "".join(f"<li>{escape(each)}" for each in (*lines, report.warning) if each)


def _row(tag: str, cells: list[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>\n"


def _chart(plot: Callable[[Axes, str], None]) -> str:
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    for axes, (wait, title) in zip(figure.subplots(1, 2), _WAITS.items(), strict=True):
        axes.set_prop_cycle(color=_OTHER_COLOURS)
        plot(axes, wait)
        axes.set_title(title)
        axes.grid(alpha=0.3)
        for axis in (axes.xaxis, axes.yaxis):
            if axis.get_scale() == "log":
                axis.set_major_locator(_locator_for(*axis.get_view_interval()))
                axis.set_major_formatter("{x:,g}")
                axis.set_minor_formatter(NullFormatter())
        if axes.get_xscale() == "linear" and not isinstance(
            axes.xaxis.get_major_locator(), FixedLocator
        ):
            axes.xaxis.set_major_locator(MaxNLocator(_MOST_TICKS))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    svg = io.StringIO()
    with mpl.rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg, format="svg")
    return svg.getvalue()[svg.getvalue().index("<svg") :]


def _locator_for(low: float, high: float) -> Locator:
    """Return one that gives a logarithmic axis a few round ticks, however wide its range is."""
    if high < 10 * low:
        return MaxNLocator(_MOST_TICKS)
    return LogLocator(subs=(1, 3) if high < 1000 * low else (1,))


def _plot_crowds(reports: Sequence[Report], axes: Axes, wait: str) -> None:
    users = [report.users for report in reports]
    for name in reports[0].modes:
        waits = [getattr(report.modes[name], wait) for report in reports]
        (line,) = axes.plot(
            users, [each.p50 for each in waits], "o-", label=name, color=_COLOURS.get(name)
        )
        axes.plot(users, [each.p95 for each in waits], "--", color=line.get_color())
    axes.set(yscale="log", ylabel="wait, ms", xlabel="typists", xticks=users)


def _plot_waits(report: Report, axes: Axes, wait: str) -> None:
    for name, summary in report.modes.items():
        axes.ecdf(
            [getattr(turn, wait) for turn in summary.turns], label=name, color=_COLOURS.get(name)
        )
    axes.set(xscale="log", xlabel="wait, ms")
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _plot_cost(report: Report, axes: Axes, wait: str) -> None:
    field, unit = "speculative_tokens", "speculative tokens"
    if report.is_paid_in_requests:
        field, unit = "extra_requests", "extra requests"
    elif report.has_cpu_time:
        field, unit = "cpu_seconds", "server CPU seconds"
    for name, summary in report.modes.items():
        cost, waits = (getattr(summary, field) or 0) / len(summary.turns), getattr(summary, wait)
        axes.errorbar(
            cost,
            waits.p50,
            [[0], [waits.p90 - waits.p50]],
            fmt="o",
            label=name,
            color=_COLOURS.get(name),
        )
    axes.set(yscale="log", ylabel="wait, ms", xlabel=f"{unit} for each message")
    axes.set_xlim(0, axes.get_xlim()[1] * 1.05)
