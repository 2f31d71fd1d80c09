"""This module tells why a completion was slow. It names no cause that the evidence leaves open."""

from typing import NamedTuple

from ..backends.http.cache import CHARS_PER_TOKEN
from ..backends.interface import EngineWork
from ..slow_turns import Cause
from .outline import Outline, Parting

_LEAST_TOKENS = 128  # fewer explain a wait only if the engine says that they took that long
_PASTE_TOKENS = 500
_SERVICE_TOKENS = 2000  # a service may take a second for any prompt
_REPLY_COST = 10  # a token takes at least so many times longer to write than to read
_LOOK_SECONDS = 0.05  # a look at the engine just before a request still tells its state


class Earlier(NamedTuple):
    """This is the same chat's last request, or else the recent one that is most like this one."""

    outline: Outline
    ended_at: float
    is_same_chat: bool
    is_latest: bool  # no other request has come between the two


class Evidence(NamedTuple):
    outline: Outline
    earlier: Earlier | None
    work: EngineWork
    arrived_at: float
    wait: float  # seconds, as are the next two
    behind: float  # for which an earlier request was in its way
    prefill: float | None  # by the engine's own clock
    prompt_tokens: int | None
    computed_tokens: int | None
    reply_tokens: int = 0  # that were written within the wait, as when it isn't streamed
    has_slots: bool = True
    is_whole: bool = True  # the service keeps no earlier part of the prompt


def cause_of(seen: Evidence) -> tuple[Cause, str | None]:
    """Return the cause, and for a change, where that is."""
    half, was_loading = seen.wait / 2, seen.work.lost_at >= seen.arrived_at - _LOOK_SECONDS
    otherwise: Cause = "unloaded" if was_loading else "unknown"
    is_prompt = seen.prefill is not None and seen.prefill >= half
    is_short = seen.computed_tokens is not None and seen.computed_tokens < _LEAST_TOKENS
    if seen.work.queued_seconds >= half or (seen.behind >= half and (is_short or not is_prompt)):
        return "queued", None
    if not is_prompt and (seen.prefill is not None or is_short):  # the time went elsewhere
        return otherwise, None
    cause, where, tokens = _largest_part(seen)
    if is_prompt:
        least = 1 if cause == "new_text" else _LEAST_TOKENS
    elif cause == "new_text" and not seen.has_slots:
        least = _SERVICE_TOKENS
    else:
        least = max(_LEAST_TOKENS, _REPLY_COST * seen.reply_tokens)
    return (cause, where) if seen.is_whole and tokens >= least else (otherwise, None)


def _largest_part(seen: Evidence) -> tuple[Cause, str | None, float]:
    """A prompt's tokens matched the earlier one's, came after a change, or are new."""
    outline, earlier = seen.outline, seen.earlier
    density = (seen.prompt_tokens or 0) / max(1, outline.chars) or 1 / CHARS_PER_TOKEN
    parting = outline.parting_from(earlier.outline) if earlier else Parting(0)
    old_chars = parting.shared_chars
    if earlier and earlier.is_same_chat and parting.cause:
        old_chars = max(old_chars, outline.chars_in(earlier.outline))
    matched = parting.shared_chars * density
    changed, new = old_chars * density - matched, (outline.chars - old_chars) * density
    loss = _loss(seen, earlier, parting) if earlier else None
    lost = matched * bool(loss)
    if seen.computed_tokens is not None:
        lost = max(0, seen.computed_tokens - changed - new)
    if loss == "unloaded":  # a change then costs nothing more
        lost, changed = lost + changed, 0
    elif changed and parting.cause != "history_changed":  # the template may have those first
        lost, changed = 0, changed + lost
    if lost > max(changed, new):
        return loss or "unknown", None, lost
    if changed > new and parting.cause:
        return parting.cause, parting.where, changed
    if (
        earlier
        and not earlier.is_same_chat
        and 2 * outline.chars_of(earlier.outline) * density > new
    ):
        return "unknown", None, 0  # a subagent has the chat's history, or the mode is wholly new
    # With no count, a little new text doesn't rule out a loss that we haven't seen.
    is_sure = seen.computed_tokens is not None or new >= min(_PASTE_TOKENS, matched)
    return "new_text", None, new * is_sure


def _loss(seen: Evidence, earlier: Earlier, parting: Parting) -> Cause | None:
    """Return why the engine would lack what matched. With no count, only if that is certain."""
    work, has_count = seen.work, seen.computed_tokens is not None
    must_roll_back = parting.shared_chars < earlier.outline.chars
    if work.lost_at > earlier.ended_at:
        return "unloaded"
    if not seen.has_slots:
        return None
    if work.was_displaced and not work.keeps_displaced:
        return "displaced"
    if earlier.is_latest and not work.was_displaced:
        may_lack = work.rolls_back is False or (has_count and not work.rolls_back)
        return "no_checkpoint" if must_roll_back and may_lack else None
    return "displaced" if has_count and (work.rolls_back or not must_roll_back) else None
