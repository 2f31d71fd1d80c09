"""This module gathers what `/status` and `/status.json` tell: figures, and nobody's text."""

from typing import Any

from ..comparison import LEAST_MESSAGES, Comparison, Estimate, quantile
from ..metrics import Metrics
from ..settings import Settings
from ..slow_turns import REASONS, cure_for
from ..speculation.speculator import Speculator

_QUANTILES = {"median": 0.5, "p90": 0.9}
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
        "Leave out store and the tools that the service runs itself.",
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


def status_of(speculator: Speculator, is_ready: bool) -> dict[str, Any]:
    settings, metrics = speculator.settings, speculator.backend.metrics
    comparison, slow = metrics.comparison, metrics.slow_turns
    is_working, verdict = _working(comparison, settings, is_ready)
    open_requests, open_tokens = speculator.open_cost()
    tokens = _counts(metrics, "speculative_tokens")
    return {
        "version": 1,
        "is_working": is_working,
        "verdict": verdict,
        "slow_turns": [each._asdict() | {"summary": str(each)} for each in slow.recent],
        "causes": [
            {"cause": cause, "turns": slow.counts[cause], "wait_ms": ms}
            | {"reason": REASONS[cause], "cure": cure_for(cause, settings.backend)}
            for cause, ms in slow.lost_ms.most_common()
        ],
        "waits": _waits(comparison, settings),
        "cost": {
            "messages": comparison.treated.messages,
            "extra_requests": sum(_counts(metrics, "extra_requests").values()) + open_requests,
            "early_tokens": sum(tokens.values()) + open_tokens,
            "unused_tokens": tokens.get("wasted", 0) + open_tokens,
        },
        "misses": _misses(metrics),
    }


def _working(comparison: Comparison, settings: Settings, is_ready: bool) -> tuple[bool | None, str]:
    early, count = comparison.treated.early, comparison.treated.messages
    if not is_ready:
        return (
            False,
            "No. The engine or the store can't be reached, or the server is shutting down.",
        )
    if failed := comparison.failures_in_a_row:
        last = "The last message" if failed == 1 else f"Each of the last {failed:,} messages"
        return (
            False,
            f"No. {last} has failed, with status {comparison.last_status} from the engine.",
        )
    if settings.chosen_mode == "off":
        return False, "No. The mode is off, so nothing is done early."
    if not count:
        return None, "It is too early to say. No message has been answered outside the holdout."
    share = f"{early:,} of {count:,} messages ({early / count:.0%}) gained from early work."
    failures = f" {comparison.failures:,} more have failed." * bool(comparison.failures)
    answer = "Yes" if 2 * early >= count else "Partly" if early else "No"
    return bool(early), f"{answer}. {share}{failures}"


def _waits(comparison: Comparison, settings: Settings) -> dict[str, Any]:
    treated, held_out = sorted(comparison.treated.waits), sorted(comparison.held_out.waits)
    is_enough = min(len(treated), len(held_out)) >= LEAST_MESSAGES
    verdict = "There is nothing to compare with. Give --holdout 0.1 to measure the saving."
    if is_enough:
        verdict = _verdict(quantile(held_out, 0.5).minus(quantile(treated, 0.5)))
    elif settings.holdout:
        verdict = f"There are too few messages to compare. Each group needs {LEAST_MESSAGES}."
    figures: dict[str, Any] = {"verdict": verdict}
    figures["messages"] = {"with": len(treated), "without": len(held_out)}
    for name, share in _QUANTILES.items():
        ours, theirs = (quantile(each, share) if each else None for each in (treated, held_out))
        saving = theirs.minus(ours) if is_enough and ours and theirs else None
        figures[name] = {
            "with_ms": ours and _ms(ours.value),
            "without_ms": theirs and _ms(theirs.value),
            "saving_ms": saving and dict(zip(saving._fields, map(_ms, saving), strict=True)),
        }
    return figures


def _verdict(saving: Estimate) -> str:
    if saving.low > 0.001:  # less is below what the clock can tell
        return f"earlyfill saves {_ms(saving.value):,} ms of the median wait."
    if saving.high < -0.001:
        return f"The median wait is {_ms(-saving.value):,} ms longer with earlyfill."
    return "No saving can be told from chance."


def _misses(metrics: Metrics) -> list[dict[str, Any]]:
    """Return the commonest first."""
    misses = []
    for label, count in sorted(_counts(metrics, "misses").items(), key=lambda each: -each[1]):
        field = "an unusual field" if label == "other" else f"the field {label}"
        usual = f"The hint differed in {field}", _SAME_IN_BOTH.format("fields")
        reason, cure = _MISSES.get(label, usual)
        misses.append({"field": label, "messages": count, "reason": reason, "cure": cure})
    return misses


def _counts(metrics: Metrics, name: str) -> dict[str, int]:
    """Return a counter's values by its one label."""
    families = metrics.registry.restricted_registry([f"earlyfill_{name}_total"]).collect()
    samples = (each for family in families for each in family.samples)
    return {label: int(each.value) for each in samples for label in each.labels.values()}


def _ms(seconds: float) -> int:
    return round(seconds * 1000)
