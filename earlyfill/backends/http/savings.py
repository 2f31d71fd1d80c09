"""This module follows early work from slot to slot, until a message has used it or it is lost."""

from ...core import Usage
from ..interface import EngineWork
from .cache import CHARS_PER_TOKEN, LONG_CHARS, ModelCache
from .held import Early, Held

_FEW_TOKENS = 16  # an engine computes so many again even of a prompt that it has
_OVERHEAD_SECONDS = 0.3  # of a request, at most
_MOST_OF_IT = 0.9  # of the time that a whole prompt would take


def source_of(held: Held, model: ModelCache, before: Held | None) -> Held | None:
    """Return what the engine is likely to reuse for this prompt. Call it before the request."""
    may_fetch = not model.traits or model.traits.keeps_displaced
    cached = filter(None, (before, *(model.displaced if may_fetch else ())))
    return max(cached, key=lambda each: each.prompt.shared_chars(held.prompt), default=None)


def was_displaced(held: Held, model: ModelCache, before: Held | None) -> bool:
    in_slot = before.prompt.shared_chars(held.prompt) if before else 0
    is_taken = bool(model.slots) or model.is_foreign
    shared = (each.prompt.shared_chars(held.prompt) for each in model.displaced)
    return is_taken and any(each > in_slot + LONG_CHARS // 2 for each in shared)


def carry_over(
    source: Held | None, held: Held, usage: Usage, seconds: float, is_early: bool
) -> None:
    """Note what a request that took so long has reused, and if it was early, what it has added."""
    shared, early, chars = 0.0, Early(), held.prompt.chars
    if source and source.prompt.chars:
        shared = source.prompt.shared_chars(held.prompt)
        rate = source.seconds / source.prompt.chars
        if usage.reused_tokens is not None:
            density = source.tokens / source.prompt.chars or held.tokens / max(1, chars)
            shared = min(shared, usage.reused_tokens / (density or 1))
        elif not seconds or seconds > _OVERHEAD_SECONDS + _MOST_OF_IT * rate * chars:
            shared = 0  # nothing shows that the engine had any of it
        elif rate:  # without a count, the time tells, with room for a longer prompt's slower pace
            shared -= min(
                shared, max(0, (seconds - _OVERHEAD_SECONDS) / rate - 2 * (chars - shared))
            )
        start, tokens, taken = source.early
        kept = max(0, shared - start) / max(1, source.prompt.chars - start)
        held.seconds, early = rate * shared, Early(start, kept * tokens, kept * taken)
    new_tokens = (chars - shared) * (
        held.tokens / chars if held.is_counted and chars else 1 / CHARS_PER_TOKEN
    )
    if usage.reused_tokens is not None:
        new_tokens = held.tokens - usage.reused_tokens
    elif seconds < _OVERHEAD_SECONDS and not held.piece_end and not early.tokens:
        new_tokens = 0  # the engine had it already
    if new_tokens > _FEW_TOKENS:
        held.seconds += seconds
        if is_early:
            start = early.start if early.tokens else int(shared)
            early = Early(start, early.tokens + new_tokens, early.seconds + seconds)
    held.early = early


def settle(held: Held, model: ModelCache, work: EngineWork) -> None:
    """A message has used this prompt, so its early work has paid."""
    work.early_tokens = round(held.early.tokens)
    work.saved_seconds += held.early.seconds
    held.early, work.lost_at = Early(), model.lost_at
    if traits := model.traits:
        work.keeps_displaced = traits.keeps_displaced
        work.rolls_back = {"free": True, "sparse": False, "none": False}.get(traits.rollback)
