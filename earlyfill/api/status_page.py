"""This module writes the status as a page."""

from collections.abc import Iterable, Iterator
from html import escape
from typing import Any

from ..comparison import KEPT_WAITS
from ..slow_turns import seconds_text

_SLOWEST_TURNS = 5
_QUANTILES = {"median": "Median", "p90": "90th percentile"}


def status_page(status: dict[str, Any]) -> str:
    sections = {
        "Is it working?": _paragraphs(status["verdict"]),
        "Why turns were slow": "".join(_slow_turns(status["slow_turns"], status["causes"])),
        "The wait for the first text": "".join(_waits(status["waits"])),
        "What it cost": _paragraphs(_cost(**status["cost"])),
        "Why drafts were missed": _misses(status["misses"]),
    }
    body = "\n".join(
        f"<section><h2>{title}</h2>{html}</section>" for title, html in sections.items()
    )
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>earlyfill status</title>
<link rel="icon" href="icon.svg">
<link rel="stylesheet" href="page.css">
<link rel="stylesheet" href="status.css">
<main>
<h1>earlyfill status</h1>
{body}
<p class="note">These figures are this process's, since its start. Any completion may be a slow
turn. The other figures count only typed messages, and not titles or tool steps. Waits are the last
{KEPT_WAITS:,} of each group, from a request's arrival here to its first text.</p>
</main>
</html>
"""


def _slow_turns(turns: list[Any], causes: list[Any]) -> Iterator[str]:
    if not causes:
        yield _paragraphs("No completion has waited over a second for its first text.")
        return
    count, lost = (sum(each[name] for each in causes) for name in ("turns", "wait_ms"))
    many = "One completion has" if count == 1 else f"{count:,} completions have"
    yield _paragraphs(f"{many} waited over a second, for {seconds_text(lost / 1000)} in all.")
    yield "<table>" + _row("th", "Cause", "Turns", "Waited")
    for each in causes:
        cause = escape(each["reason"][0].upper() + each["reason"][1:], quote=False)
        cause += f"<small>{escape(each['cure'], quote=False)}</small>" if each["cure"] else ""
        yield _row("td", cause, f"{each['turns']:,}", seconds_text(each["wait_ms"] / 1000))
    slowest = sorted(turns, key=lambda each: -each["wait_ms"])[:_SLOWEST_TURNS]
    yield "</table><h3>The slowest recent turns</h3>" + _list(each["summary"] for each in slowest)


def _waits(waits: dict[str, Any]) -> Iterator[str]:
    yield _paragraphs(waits["verdict"])
    yield "<table>" + _row("th", "", "With earlyfill", "Without (holdout)", "Saving (95% interval)")
    yield _row("td", "Messages", *(f"{each:,}" for each in waits["messages"].values()), "")
    for key, name in _QUANTILES.items():
        ours, theirs, saving = waits[key].values()
        interval = "{value:,} ms ({low:,} to {high:,} ms)".format(**saving) if saving else "–"
        yield _row(
            "td", name, *("–" if ms is None else f"{ms:,} ms" for ms in (ours, theirs)), interval
        )
    yield "</table>"


def _cost(messages: int, extra_requests: int, early_tokens: int, unused_tokens: int) -> str:
    def each(total: int) -> str:
        return f", which is {total / messages:,.1f} for each message" if messages and total else ""

    return (
        f"There were {extra_requests:,} extra requests{each(extra_requests)}. Of about "
        f"{early_tokens:,} tokens that were computed early, {unused_tokens:,} have gone "
        f"unused{each(unused_tokens)}."
    )


def _misses(misses: list[Any]) -> str:
    if not (total := sum(each["messages"] for each in misses)):
        return _paragraphs("No message through the APIs has missed its draft.")
    lines = (f"{m['reason']}: {m['messages']:,} of {total:,} misses. {m['cure']}" for m in misses)
    return _list(lines)


def _list(texts: Iterable[str]) -> str:
    return f"<ol>{''.join(f'<li>{escape(each, quote=False)}</li>' for each in texts)}</ol>"


def _paragraphs(*texts: str) -> str:
    return "".join(f"<p>{escape(each, quote=False)}</p>" for each in texts)


def _row(tag: str, name: str, *cells: str) -> str:
    first = f"<th>{name}</th>" if name else "<td></td>"
    return f"<tr>{first}{''.join(f'<{tag}>{each}</{tag}>' for each in cells)}</tr>\n"
