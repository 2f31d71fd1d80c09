"""An `EngineCache` has all that is known of what an engine holds. It has no I/O and no clock.

It learns from our own requests, from the counts in their answers, and from looks at the engine.
"""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from cachetools import LRUCache

from ...wire.interface import Json
from ..fingerprint import Fingerprint
from ..interface import KEPT_SECONDS
from .effect import Effect
from .held import Held, Lease
from .profiles import Traits
from .unsent import UnsentText

CHARS_PER_TOKEN = 4
ACTIVE_SECONDS = 20  # after a key or a reply, a conversation keeps its slot from others' typing
SETTLE_SECONDS = 0.5  # an engine takes note of a request's end a moment after we do
LONG_CHARS = 1000  # less is soon computed again
_READING_SECONDS = 300  # a guess may come to nothing, so it leaves a chat alone for this long
_UNSEEN_SECONDS = 240  # for which a slot is believed, where others' requests don't show


class LoadedModel(NamedTuple):
    context: int | None = None
    last_use: str | None = None  # changes with each request, from any client; "" before the first
    process: str = ""  # changes when the engine restarts, if that shows


@dataclass(eq=False)
class ModelCache:
    name: str
    traits: Traits | None = None
    slots: dict[int, Held] = field(default_factory=dict)
    displaced: deque[Held] = field(default_factory=deque)
    is_known: bool = False  # those two have all that the engine may hold
    is_foreign: bool = False  # another client has used it since we did
    last_use: str | None = None
    process: str = ""
    lost_at: float = -math.inf  # when it was last seen unloaded, or its engine restarted
    seen_process: str = ""  # at the last look or glance
    loaded_early: tuple[float, float] = (0, 0)  # from when to when, if no message has used that
    in_flight: int = 0
    used_at: float = -math.inf
    own_options: Json | None = None  # with which we last used it, and the context that they gave
    own_context: int | None = None
    is_hosted: bool = False  # so the engine never has it loaded
    effect: Effect = field(default_factory=Effect)

    def note_process(self, process: str | None, now: float) -> None:
        """With None, the model isn't in memory."""
        if process is None or (self.seen_process and process not in ("", self.seen_process)):
            self.lost_at = now
        self.seen_process = process or self.seen_process

    def displace(self, slot: int, by: Fingerprint | None = None) -> None:
        """Empty the slot. A prompt that the next one doesn't go on from may be restored later."""
        held = [*self.displaced, *filter(None, [self.slots.pop(slot, None)])]
        lost = [each for each in held if each.prompt.chars_beyond(by or Fingerprint()) > 0]
        self.displaced = deque((each for each in lost if each.prompt.chars > LONG_CHARS), 64)
        self.is_known &= len(self.displaced) < 64


class EngineCache:
    def __init__(self, slots: int, has_slots: bool) -> None:
        self.slots, self.has_slots = slots, has_slots  # without them, all requests share one cache
        self.loaded: dict[str, LoadedModel] | None = None  # None if the engine doesn't say
        self.looked_at = self.wanted_at = -math.inf  # when someone last gave a sign
        self.contested_until = -math.inf  # someone's message has met another's warm-up
        self.replying: set[Lease] = set()
        self.unsent = UnsentText()
        self._models: LRUCache[str, ModelCache] = LRUCache(64)
        self._fit_together: set[frozenset[str]] = set()

    def model(self, name: str) -> ModelCache:
        if name not in self._models:
            self._models[name] = ModelCache(name, is_known=self.is_unloaded(name))
        return self._models[name]

    def is_unloaded(self, name: str) -> bool:
        return self.loaded is not None and name not in self.loaded

    def forget(self, model: ModelCache | None = None) -> None:
        """Something that we haven't seen has used this model's slots, or with None, any model's."""
        for each in [model] if model else self._models.values():
            for slot in list(each.slots):
                each.displace(slot)
            each.is_known = False

    def note_look(self, loaded: dict[str, LoadedModel] | None, now: float) -> None:
        """The engine has said which models it has in memory."""
        for model in map(self.model, {*self._models, *(loaded or ())}):
            seen = (loaded or {}).get(model.name, LoadedModel())
            if model.process and seen.process not in ("", model.process):
                model.slots, model.displaced, model.last_use = {}, deque(), None
            model.process = seen.process or model.process
            is_gone = loaded is not None and model.name not in loaded and not model.is_hosted
            model.note_process(None if is_gone else seen.process, now)
            if loaded is not None and (model.name not in loaded or seen.last_use == ""):
                if not (model.in_flight or model.is_hosted):  # a request may be loading it
                    model.slots, model.displaced = {}, deque()
                    model.is_known, model.is_foreign, model.own_options = True, False, None
            elif model.in_flight or model.used_at > self.looked_at - SETTLE_SECONDS / 2:
                model.own_context = seen.context
            elif seen.last_use != model.last_use or seen.last_use is None:
                model.is_known, model.is_foreign = False, seen.last_use is not None
                if model.is_foreign:
                    self.forget(model)
            model.last_use = seen.last_use
        self.loaded, self.looked_at = loaded, now
        self._fit_together.add(frozenset(loaded or ()))

    def admits(self, model: ModelCache, options: Json, may_load: bool) -> bool:
        """Tell whether an early request is sure to push no model out of memory."""
        if self.loaded is None:
            return True
        if loaded := self.loaded.get(model.name):  # with other options, it would be loaded again
            if model.own_options is not None and model.own_context in (None, loaded.context):
                return options == model.own_options
            usual = loaded.context if model.own_options is None else -1
            return bool(options.get("num_ctx", usual) == loaded.context)
        together = {model.name, *self.loaded}
        return may_load and (not self.loaded or any(map(together.issubset, self._fit_together)))

    def held(self, model: ModelCache, slot: int, lease: Lease, now: float) -> Held | None:
        """Return what this slot holds, or what the lease has on an engine without slots."""
        while model.displaced and now - model.displaced[0].at > KEPT_SECONDS:
            model.displaced.popleft()
            model.is_known = False
        held = model.slots.get(slot) if self.has_slots else lease.held
        if held and model.last_use is None and now - held.at > _UNSEEN_SECONDS:
            self.forget(model)
            return None
        return held

    def hold(self, model: ModelCache, slot: int, held: Held) -> None:
        """A request takes its slot back to where the two differ, even if it is then aborted."""
        if self.has_slots:
            model.displace(slot, by=held.prompt)
            model.slots[slot], model.is_foreign = held, False
        else:
            held.lease.held = held

    def doubt(self, model: ModelCache, slot: int, held: Held) -> None:
        """This request has ended early, so any part of it may be cached."""
        if model.slots.get(slot) is held:
            model.displace(slot)
        held.lease.held = None

    def slot_for(
        self,
        model: ModelCache,
        lease: Lease,
        prompt: Fingerprint,
        now: float,
        need: Literal["sent", "typed", "guess"],
    ) -> int | None:
        """Return the slot that has most of this prompt, as an engine would, if one may be had."""

        def rank(slot: int) -> tuple[int, bool, bool, float]:
            if not (held := model.slots.get(slot)):
                return 0, False, True, 0
            shared = held.prompt.shared_chars(prompt) // LONG_CHARS
            return shared, held.lease is lease, False, -max(held.at, held.lease.active_until)

        def is_free(slot: int) -> bool:
            if not (held := model.slots.get(slot)) or held.lease is lease:
                return True
            if need == "sent" or held.lease in self.replying:
                return held.lease not in self.replying
            # Whoever is typing outranks a chat that has gone, but not an agent in mid-task.
            is_others = bool(held.lease.user and lease.user) and held.lease.user != lease.user
            seconds = ACTIVE_SECONDS * (is_others or held.calls_tool)
            is_recent = now - held.at < (_READING_SECONDS if need == "guess" else seconds)
            is_loss = held.kind == "sent" and held.prompt.chars_beyond(prompt) > LONG_CHARS
            return not (is_recent and is_loss) and held.lease.active_until <= now

        if not self.has_slots:
            return 0
        best = max(range(self.slots), key=rank)
        if need != "sent" and rank(best)[0] and not (is_free(best) or model.slots[best].is_named):
            return None  # the engine would pick that one all the same
        return max(filter(is_free, range(self.slots)), key=rank, default=None)
