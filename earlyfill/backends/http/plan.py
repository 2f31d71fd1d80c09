"""This module decides a box's next early request, from what the engine holds. It sends nothing.

A warm-up does only work that the next request would cause anyway, and never cuts back or hides what
that request needs. A short piece does both to a prompt that is cached, so a prefix goes in pieces
only where the engine is known not to have it.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from ...core import Request
from ...text import shared_length
from ...wire.interface import Json, WireRequest
from ..fingerprint import Fingerprint
from ..interface import Control, PayForWarmUp, PrefillUntil, Prefix
from .cache import CHARS_PER_TOKEN, LONG_CHARS, EngineCache, ModelCache
from .call import defused
from .held import Held, Kind, Lease
from .pieces import PieceSizer, end_at_checkpoint
from .profiles import Traits

_LOSSY = ("checkpoints", "none")  # a dummy turn makes these compute the end of the prefix again
_MOST_GROWTH = 8  # of a piece, against one that is paced
SHORT_CHARS = 256  # less takes no longer to compute than to warm
# A warm-up that is billed must add a paste, or a history long enough for a service to cache.
_BILLED_TEXT_CHARS, _BILLED_HISTORY_CHARS = 256, 3500
# llama-server keeps 32 checkpoints, and each request adds two. The one before the text must stay.
_TEXT_REQUESTS, _AT_PAUSES, _STEP_CHARS = 12, 2, 96


class Target(NamedTuple):
    request: Request
    until: PrefillUntil
    pay: PayForWarmUp
    draft: Control | None = None  # to be sent in place of the last warm-up
    prefix: Prefix | None = None  # if that is all there is to warm


@dataclass
class Work:
    """This tells how far a box has got with one prefix, and with the text after it."""

    request: Request  # with no text in its last message
    prefix: Fingerprint
    load_options: Json
    rendered: str | None = None  # up to the text; "" if the engine can't say
    reached: int = 0  # characters of the prefix, for the present target
    text: str = ""  # that was last sent
    is_closed: bool = False  # whether the tokens that close the turn followed that
    text_requests: int = 0
    may_have_file: bool = False  # until that has been tried


class Engine(NamedTuple):
    """This has what the planner may know of an engine and one of its models."""

    cache: EngineCache
    model: ModelCache
    traits: Traits
    prefix_pieces: PieceSizer
    text_pieces: PieceSizer
    step_chars: int  # the least new text for a warm-up at a word's end
    block_chars: int  # or for any warm-up, if the cache is reused in whole blocks


class Send(NamedTuple):
    kind: Kind
    slot: int
    text: str = ""  # of the last message
    prompt: str = ""  # if it goes as a start of the rendered request
    chars: int = 0  # that it adds to the cache
    is_piece: bool = False
    is_draft: bool = False
    is_lossy: bool = False  # the real request computes its end again, and so shouldn't wait for it


class Render:
    """The next step depends on how the engine's template writes the prefix."""


class Restore(NamedTuple):
    """A slot file may have more of the prefix than the engine has."""

    slot: int


class Wait(NamedTuple):
    reason: str


class Refuse(NamedTuple):
    reason: str = ""  # none if there is just nothing left to do


Step: TypeAlias = Send | Render | Restore | Wait | Refuse

NO_SLOT = Wait("the engine had no slot free")
_NO_ROLLBACK = Refuse("the engine can't roll this model's cache back")
_UNHELPFUL = Refuse("such warm-ups had not helped on this model")


def plan(engine: Engine, lease: Lease, target: Target, work: Work, now: float) -> Step:
    cache, model, prefix = engine.cache, engine.model, target.prefix
    may_load = not prefix or prefix.is_awaited or prefix.may_load
    if not (model.is_hosted or cache.admits(model, work.load_options, may_load)):
        return Refuse("that could have unloaded or reloaded a model")
    is_guess = bool(prefix and prefix.is_guess)
    slot = cache.slot_for(model, lease, work.prefix, now, "guess" if is_guess else "typed")
    if slot is None:
        return NO_SLOT
    held = cache.held(model, slot, lease, now)
    if model.is_hosted:
        return _billed(target, work, held, lease)
    if held and _would_cut_history(target, work, held):
        return Refuse("the edit may be cancelled, and the later turns are cached")
    if step := _for_prefix(engine, target, work, held, slot, now):
        return step
    return Refuse() if prefix else _for_text(engine, target, work, held, lease, slot, now)


def _billed(target: Target, work: Work, held: Held | None, lease: Lease) -> Step:
    request, text = target.request, target.request.last_text
    if target.draft:
        return Send("text", 0, text, is_draft=True)
    if target.prefix and not target.prefix.is_awaited:  # nobody may be there to pay for it
        return Refuse()
    new_text = len(text) - _warmed_chars(text, work, held, lease)
    if isinstance(request, WireRequest):
        if not request.wire.may_warm(request.body):
            return Refuse("the service would not have cached it")
        new_text *= request.wire.warms_last_text
    chars = new_text + work.prefix.chars_beyond(held.prompt if held else Fingerprint())
    if new_text < _BILLED_TEXT_CHARS and chars < _BILLED_HISTORY_CHARS:
        return Refuse("" if held else "it was too short for the service to cache")
    return Send("text" if text else "chat", 0, text, chars=chars)


def _would_cut_history(target: Target, work: Work, held: Held) -> bool:
    """Tell whether an earlier message is being edited, and has too little new text to matter."""
    prefix, text = work.prefix, target.request.last_text
    if held.kind != "sent" or prefix.chars_beyond(held.prompt):
        return False
    shared = _shared_text(held.prompt, work, text)
    is_edit = shared > 0 or prefix.chars > prefix.start_chars
    later_chars = held.prompt.chars - prefix.chars - shared
    return is_edit and later_chars > LONG_CHARS and len(text) - shared < 2 * SHORT_CHARS


def _for_prefix(
    engine: Engine, target: Target, work: Work, held: Held | None, slot: int, now: float
) -> Step | None:
    cache, model, traits, prefix = engine.cache, engine.model, engine.traits, target.prefix
    wanted, has_text = work.prefix, bool(target.request.last_text)
    holds = held.prompt if held else Fingerprint()
    shared = wanted.shared_chars(holds)
    # The slot goes on with another chat, and such a model may have no state from where they part.
    is_lost = traits.rollback in _LOSSY and holds.chars - shared > SHORT_CHARS
    is_lost &= shared >= LONG_CHARS and has_text and not work.text
    if is_lost and _shared_text(holds, work, target.request.last_text) <= 0:
        shared = 0
    if (missing := wanted.chars - shared) < SHORT_CHARS and not (held and held.piece_end):
        loads = cache.is_unloaded(model.name) and not (has_text or held or work.reached)
        return Send("chat", slot) if loads else None
    if not cache.has_slots:  # nothing is displaced there, and the text brings its prefix along
        is_due = not has_text and not model.effect.is_paused("chat", now)
        return Send("chat", slot, chars=missing) if is_due else None
    may_restore = traits.keeps_displaced or cache.slots > 1
    others = model.displaced if may_restore or not held else ()
    better = [each.prompt for each in others if each.prompt.shared_chars(wanted) > shared]
    is_known = model.is_known or (bool(held) and not may_restore)
    if prefix and not prefix.is_awaited and model.is_foreign:
        return Refuse("another client was using the engine")
    if prefix and prefix.is_guess and _may_hold_chat(engine, prefix, wanted, better, is_known):
        return Refuse("the engine still had it, with a chat that may go on")
    if work.may_have_file:
        return Restore(slot)
    if work.rendered is None:
        return Render()
    raw = "" if model.effect.is_paused("raw", now) else work.rendered.rstrip()
    start = _start_of_pieces(raw, wanted, holds, held, traits)
    if raw and start is not None and is_known and not (better or is_lost):
        is_sparse = traits.rollback == "sparse"
        # Each piece costs a request, so they grow while nobody else is likely to be kept waiting.
        is_sure = not (prefix and (prefix.is_guess or not prefix.is_awaited))
        grown = min(2 * held.piece_end, _MOST_GROWTH * engine.prefix_pieces.chars) if held else 0
        least = grown * (is_sure and now > cache.contested_until)
        paced = engine.prefix_pieces.end_of_next(raw, start, least)
        end = end_at_checkpoint(raw, start) if is_sparse else paced
        if end <= start:
            return None
        step = Send("raw", slot, prompt=raw[:end], chars=end - start, is_piece=not is_sparse)
    elif prefix and prefix.is_rough:
        return Refuse("it had only another folder's prefix")
    elif cache.replying:  # a whole batch would hold their replies up
        return NO_SLOT
    else:
        is_lossy = traits.rollback == "sparse" or (not raw and traits.rollback in _LOSSY)
        if is_lossy and missing < 2 * traits.checkpoint_tokens * CHARS_PER_TOKEN:
            return None if has_text else _NO_ROLLBACK
        if not raw and model.effect.is_paused("chat", now):
            return _UNHELPFUL
        if not raw and traits.rollback == "none":
            return None if has_text else _NO_ROLLBACK
        step = Send("raw" if raw else "chat", slot, prompt=raw, chars=missing, is_lossy=is_lossy)
    is_new = (len(step.prompt) or wanted.chars) > work.reached
    return step if is_new else Refuse("the engine kept nothing of it")


def _may_hold_chat(
    engine: Engine, prefix: Prefix, wanted: Fingerprint, better: list[Fingerprint], is_known: bool
) -> bool:
    """Tell whether the engine may have a chat with this prefix, which a warm-up would cut back."""
    if not engine.traits.may_cut:
        return False
    if any(each.chars_beyond(wanted) > 2 * SHORT_CHARS for each in better):
        return True
    if is_known or not (last := prefix.last_session):
        return False
    if last.last_use and last.last_use == engine.model.last_use:
        return last.chars > 2 * SHORT_CHARS or engine.traits.rollback != "free"
    return last.chars > 2 * SHORT_CHARS and engine.traits.keeps_displaced


def _start_of_pieces(
    raw: str, wanted: Fingerprint, holds: Fingerprint, held: Held | None, traits: Traits
) -> int | None:
    """Return a place in the rendered prefix that the slot's cache surely doesn't go past."""
    shared = wanted.shared_chars(holds)
    if held and held.piece_end and not held.prompt.chars_beyond(wanted):
        return held.piece_end
    if not shared and not (wanted.tools and wanted.tools == holds.tools):
        return 0
    if shared < wanted.start_chars or traits.rollback == "sparse":
        return None  # only the template knows whether the tools come first
    return max(0, min(len(raw) - wanted.chars + shared + SHORT_CHARS, len(raw) - 1))


def _for_text(
    engine: Engine,
    target: Target,
    work: Work,
    held: Held | None,
    lease: Lease,
    slot: int,
    now: float,
) -> Step:
    text, rollback = target.request.last_text, engine.traits.rollback
    # Such a model may compute the whole prefix again if the text is changed.
    is_fragile = rollback != "free" and work.prefix.chars >= LONG_CHARS
    is_paused = engine.model.effect.is_paused("text", now)
    if is_paused or rollback in ("sparse", "none", "unknown"):
        is_cheap = rollback == "free" or work.prefix.chars + len(text) < LONG_CHARS
        if target.draft and is_cheap:
            return Send("text", slot, text, is_draft=True)
        return _UNHELPFUL if is_paused else _NO_ROLLBACK
    left = _TEXT_REQUESTS - work.text_requests if is_fragile else math.inf
    start = warmed = _warmed_chars(text, work, held, lease)
    if held and len(text) > SHORT_CHARS:
        start = max(start, _shared_text(held.prompt, work, text))
    # The rest is spread over the requests that are left. With none, a long rest gets no draft.
    least = int((len(text) - start) / left) if left > 0 else 0
    end = engine.text_pieces.end_of_next(text, start, least)
    is_piece = end < len(text)
    if target.draft and not is_piece:
        return Send("text", slot, text, is_draft=True)
    if left <= 0 or not (is_piece or _is_due(engine, target, work, held, warmed, is_fragile)):
        return Refuse()
    if work.rendered is None and engine.cache.has_slots:
        return Render()
    # A chat request would end in the tokens that close the turn, which the next key rolls back.
    is_open = is_piece or is_fragile or target.until != "turn"
    spelt = text[:end] if isinstance(target.request, WireRequest) else defused(text[:end])
    is_raw = is_open and work.rendered and not engine.model.effect.is_paused("raw", now)
    prompt = f"{work.rendered}{spelt}".rstrip() if is_raw and not text[0].isspace() else ""
    return Send("text", slot, text[:end], prompt, end - start, is_piece)


def _is_due(
    engine: Engine, target: Target, work: Work, held: Held | None, warmed: int, is_fragile: bool
) -> bool:
    """Tell whether a warm-up for the whole text would shorten the wait."""
    text, until = target.request.last_text, target.until
    new_chars = len(text) - warmed
    if not text.strip():
        return False
    if not (engine.cache.has_slots or held) and len(target.request.messages) > 1:
        return True  # the history or the system prompt may have left the engine's cache
    if engine.block_chars:
        return new_chars >= engine.block_chars
    if is_fragile:
        is_pause = until != "words" and work.text_requests < _AT_PAUSES
        return new_chars >= (1 if is_pause else _STEP_CHARS)
    if until != "words" or not engine.step_chars:
        return bool(text[warmed:].strip() or work.text[warmed:].strip()) or (
            until == "turn" and not work.is_closed
        )
    return new_chars >= (engine.step_chars if text[-1].isspace() else _STEP_CHARS)


def _shared_text(holds: Fingerprint, work: Work, text: str) -> int:
    """Return how much of the text a slot has from a sent message, as when that is edited."""
    return holds.shared_chars(work.prefix.then(("user", text))) - work.prefix.chars


def _warmed_chars(text: str, work: Work, held: Held | None, lease: Lease) -> int:
    is_ours = held and held.kind == "text" and held.lease is lease
    return shared_length(work.text, text) if is_ours else 0
