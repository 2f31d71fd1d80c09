"""This module renders a report as a table for the terminal."""

from rich import box
from rich.table import Table
from rich.text import Text

from .summary import Report, Summary


def rows(report: Report) -> list[list[str]]:
    """Return a row of headings and then a row for each figure, with a column for each mode."""
    name, baseline = next(iter(report.modes.items()))
    columns = [_figures(summary, baseline, name) for summary in report.modes.values()]
    body = [[label, *(column[label] for column in columns)] for label in columns[0]]
    return [["", *report.modes], *body]


def table(report: Report) -> Table:
    headings, *body = rows(report)
    crowd = f", {report.users} typists" if report.users > 1 else ""
    title = Text(f"{report.traces}{crowd}{network(report)}\n{report.model}")
    result = Table(title=title, box=box.SIMPLE_HEAD)
    for index, heading in enumerate(headings):
        result.add_column(heading, justify="right" if index else "left", no_wrap=not index)
    for row in body:
        result.add_row(*row)
    return result


def network(report: Report) -> str:
    return f", {report.round_trip_ms:g} ms round trip added" if report.round_trip_ms else ""


def _figures(summary: Summary, baseline: Summary, baseline_name: str) -> dict[str, str]:
    figures: dict[str, str] = {}
    for label, waits, base in (
        ("first text", summary.first_text_ms, baseline.first_text_ms),
        ("first 60 characters", summary.first_60_chars_ms, baseline.first_60_chars_ms),
        ("whole reply", summary.whole_reply_ms, baseline.whole_reply_ms),
    ):
        figures |= {f"{label}, {name}": f"{ms:.1f} ms" for name, ms in vars(waits).items()}
        figures[f"{label}, p50 shorter by"] = ratio(base.p50, waits.p50)
    return figures | {
        "server CPU time": _known(summary.cpu_seconds, "{:.1f} s"),
        f"CPU time against {baseline_name}": ratio(summary.cpu_seconds, baseline.cpu_seconds),
        "speculative tokens": _known(summary.speculative_tokens),
        "wasted tokens": _known(summary.wasted_tokens),
        "draft adopted whole": f"{summary.adoption['whole']:.0%}",
        "draft adopted in part": f"{summary.adoption['part']:.0%}",
        "no draft adopted": f"{summary.adoption['none']:.0%}",
        f"same reply as {baseline_name}": f"{summary.same_replies} of {len(summary.turns)}",
    }


def _known(value: float | None, form: str = "{}") -> str:
    return "unknown" if value is None else form.format(value)


def ratio(a: float | None, b: float | None) -> str:
    return _known(a / b if a is not None and b else None, "{:.2f}×")
