"""`/status` tells an operator what earlyfill saves and costs. It has figures, and nobody's text."""

from collections.abc import Iterator
from html import escape

from ..comparison import KEPT_WAITS, LEAST_MESSAGES, Comparison, Estimate, quantile
from ..metrics import Metrics
from ..settings import Settings

_QUANTILES = {"Median": 0.5, "90th percentile": 0.9}
_SAME_IN_BOTH = "Give the hint the same {} as the completion."
# For each label of `misses_total`, its cause and its cure.
_MISSES = {
    "no_hint": (
        "earlyfill saw no typing",
        "Add the tag to the page and allow its origin, or post hints.",
    ),
    "new_chat": (
        "It was a chat's first message, which the tag can't draft",
        "Its system prompt is still warmed. To draft it too, post hints.",
    ),
    "unproved": (
        "The page hadn't proved which chat it shows",
        "It must show the last turns whole. After a greeting or a restart, that takes a message.",
    ),
    "not_drafted": (
        "The text was known, but no draft had begun",
        "Raise --draft-requests or --backend-slots. A message that is sent at once has no cure.",
    ),
    "mode": ("The mode allows no drafts", "Give --mode draft."),
    "not_safe": (
        "The request has the service act or store it, so it is only relayed",
        "Leave out `store` and the tools that the service runs itself.",
    ),
    "stored": ("A stored response can't be drafted", 'Send "store": false.'),
    "user": ("The hint named another user", _SAME_IN_BOTH.format("user")),
    "headers": (
        "The hint had other headers",
        _SAME_IN_BOTH.format("headers") + " Name any that vary with --unkeyed-header.",
    ),
    "messages.system": (
        "The system prompt had changed",
        "Take the clock, memories and passages out of it, or put them in the hint too.",
    ),
    "messages.history": ("The earlier turns had changed", _SAME_IN_BOTH.format("history")),
    "messages.last": (
        "The message wasn't the text that was typed",
        "Post a hint at every key, with whatever the application adds to the message.",
    ),
}


def status_page(metrics: Metrics, settings: Settings, is_ready: bool) -> str:
    comparison = metrics.comparison
    sections = {
        "Is it working?": _paragraphs(_working(comparison, settings, is_ready)),
        "The wait for the first text": "".join(_waits(comparison, settings)),
        "What it cost": _paragraphs(_cost(metrics)),
        "The commonest reason for a miss": _paragraphs(*_commonest_miss(metrics)),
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
<p class="note">These figures are this process's, since its start. Only typed messages count, and
not titles or tool steps. Waits are the last {KEPT_WAITS:,} of each group, from a request's arrival
here to its first text.</p>
</main>
</html>
"""


def _working(comparison: Comparison, settings: Settings, is_ready: bool) -> str:
    early, count = comparison.treated.early, comparison.treated.messages
    if not is_ready:
        return "No. The engine or the store can't be reached, or the server is shutting down."
    if settings.chosen_mode == "off":
        return "No. The mode is off, so nothing is done early."
    if not count:
        return "It is too early to say. No message has been answered outside the holdout."
    share = f"{early:,} of {count:,} messages ({early / count:.0%})"
    return f"{'Yes' if early else 'No'}. {share} were drafted or prefilled early."


def _waits(comparison: Comparison, settings: Settings) -> Iterator[str]:
    treated, held_out = sorted(comparison.treated.waits), sorted(comparison.held_out.waits)
    is_enough = min(len(treated), len(held_out)) >= LEAST_MESSAGES
    if is_enough:
        yield _paragraphs(_verdict(quantile(held_out, 0.5).minus(quantile(treated, 0.5))))
    elif settings.holdout:
        yield _paragraphs(
            f"There are too few messages to compare. Each group needs {LEAST_MESSAGES}."
        )
    else:
        yield _paragraphs(
            "There is nothing to compare with. Give --holdout 0.1 to measure the saving."
        )
    yield "<table>" + _row("th", "", "With earlyfill", "Without (holdout)", "Saving (95% interval)")
    yield _row("td", "Messages", f"{len(treated):,}", f"{len(held_out):,}", "")
    for name, share in _QUANTILES.items():
        ours, theirs = (quantile(each, share) if each else None for each in (treated, held_out))
        saving = _with_interval(theirs.minus(ours)) if is_enough and ours and theirs else "–"
        yield _row(
            "td", name, *(_ms(each.value) if each else "–" for each in (ours, theirs)), saving
        )
    yield "</table>"


def _verdict(saving: Estimate) -> str:
    if saving.low > 0.001:  # less is below what the clock can tell
        return f"earlyfill saves {_ms(saving.value)} of the median wait."
    if saving.high < -0.001:
        return f"The median wait is {_ms(-saving.value)} longer with earlyfill."
    return "No saving can be told from chance."


def _cost(metrics: Metrics) -> str:
    requests, tokens = _counts(metrics, "extra_requests"), _counts(metrics, "speculative_tokens")
    extra, wasted = sum(requests.values()), tokens.get("wasted", 0)
    messages = metrics.comparison.treated.messages

    def each(total: int) -> str:
        return f", which is {total / messages:,.1f} for each message" * bool(messages and total)

    return (
        f"There were {extra:,} extra requests{each(extra)}. Of {sum(tokens.values()):,} tokens "
        f"that the engine reported computing early, {wasted:,} went unused{each(wasted)}."
    )


def _commonest_miss(metrics: Metrics) -> list[str]:
    if not (misses := _counts(metrics, "misses")):
        return ["No message through the APIs has missed its draft."]
    label = max(misses, key=misses.__getitem__)
    field = "an unusual field" if label == "other" else f"`{label}`"
    usual = f"The hint differed in {field}", _SAME_IN_BOTH.format("fields")
    cause, cure = _MISSES.get(label, usual)
    return [f"{cause}: {misses[label]:,} of {sum(misses.values()):,} misses ({label}).", cure]


def _counts(metrics: Metrics, name: str) -> dict[str, int]:
    """Return a counter's values by its one label."""
    families = metrics.registry.restricted_registry([f"earlyfill_{name}_total"]).collect()
    samples = (each for family in families for each in family.samples)
    return {label: int(each.value) for each in samples for label in each.labels.values()}


def _with_interval(saving: Estimate) -> str:
    return f"{_ms(saving.value)} ({_ms(saving.low).removesuffix(' ms')} to {_ms(saving.high)})"


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:z,.0f} ms"


def _paragraphs(*texts: str) -> str:
    return "".join(f"<p>{escape(each, quote=False)}</p>" for each in texts)


def _row(tag: str, name: str, *cells: str) -> str:
    first = f"<th>{name}</th>" if name else "<td></td>"
    return f"<tr>{first}{''.join(f'<{tag}>{each}</{tag}>' for each in cells)}</tr>\n"
