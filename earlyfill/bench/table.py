"""This module renders a report as a table for the terminal."""

from rich import box
from rich.table import Table
from rich.text import Text

from .summary import Report, Summary


def rows(report: Report) -> list[list[str]]:
    """Return a row of headings and then a row for each figure, with a column for each mode."""
    name, baseline = next(iter(report.modes.items()))
    columns = [_figures(report, each, baseline, name) for each in report.modes.values()]
    body = [[label, *(column[label] for column in columns)] for label in columns[0]]
    return [["", *report.modes], *body]


def table(report: Report) -> Table:
    headings, *body = rows(report)
    crowd = f", {report.users} typists" if report.users > 1 else ""
    title = Text(f"{report.traces}{crowd}{conditions(report)}\n{report.model}")
    result = Table(title=title, caption=report.warning, box=box.SIMPLE_HEAD)
    for index, heading in enumerate(headings):
        result.add_column(heading, justify="right" if index else "left", no_wrap=not index)
    for row in body:
        result.add_row(*row)
    return result


def conditions(report: Report) -> str:
    turns = next(iter(report.modes.values())).turns
    follow_ups = sum(bool(each.earlier_turns) for each in turns)
    facts = {
        f"{follow_ups} of {len(turns)} with a history": follow_ups,
        "from a cold start": report.is_cold,
        f"{report.round_trip_ms:g} ms round trip added": report.round_trip_ms,
    }
    return "".join(f", {text}" for text, holds in facts.items() if holds)


def change(before: float, after: float) -> str:
    factor = max(before, after) / (min(before, after) or 0.01)
    return (
        "the same"
        if factor < 1.005
        else f"{factor:.2f}× {'shorter' if after < before else 'longer'}"
    )


def requests_each(summary: Summary) -> float | None:
    return summary.extra_requests and summary.extra_requests / len(summary.turns)


def _figures(
    report: Report, summary: Summary, baseline: Summary, baseline_name: str
) -> dict[str, str]:
    figures: dict[str, str] = {}
    for label, waits, base in (
        ("first text", summary.first_text_ms, baseline.first_text_ms),
        ("first 60 characters", summary.first_60_chars_ms, baseline.first_60_chars_ms),
        ("whole reply", summary.whole_reply_ms, baseline.whole_reply_ms),
    ):
        figures |= {f"{label}, {name}": f"{ms:.1f} ms" for name, ms in vars(waits).items()}
        figures[f"{label}, p50 against {baseline_name}"] = change(base.p50, waits.p50)
    if not report.has_cpu_time:
        figures["extra requests for a message"] = _known(requests_each(summary), "{:.1f}")
    else:
        figures["server CPU time, in all"] = _known(summary.cpu_seconds, "{:.1f} s")
        figures[f"CPU time against {baseline_name}"] = ratio(
            summary.cpu_seconds, baseline.cpu_seconds
        )
    return figures | {
        "speculative tokens, in all": _known(summary.speculative_tokens),
        "wasted tokens, in all": _known(summary.wasted_tokens),
        "draft adopted whole": f"{summary.adoption['whole']:.0%}",
        "draft adopted in part": f"{summary.adoption['part']:.0%}",
        "no draft adopted": f"{summary.adoption['none']:.0%}",
        f"same reply as {baseline_name}": f"{summary.same_replies} of {len(summary.turns)}",
    }


def _known(value: float | None, form: str = "{}") -> str:
    return "unknown" if value is None else form.format(value)


def ratio(a: float | None, b: float | None) -> str:
    return _known(a / b if a is not None and b else None, "{:.2f}×")
