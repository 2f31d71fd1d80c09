"""A pool knows what each of an engine's slots holds, since when, and who may displace it."""

import asyncio
import math
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..interface import MOST_PARALLEL_DRAFTS
from .contents import Contents, Outline

ACTIVE_SECONDS = 20  # after a key or a reply, a conversation keeps its slot from others' typing
_SMALL_LOSS_CHARS = 1500  # so little is soon computed again, and isn't worth another's wait


@dataclass(eq=False)
class Lease:
    """A lease is one text box's claim on an engine."""

    preempt: Callable[[], None]  # another conversation needs its room
    forget_cache: Callable[[], None]  # the engine has lost what it had warmed
    user: str = ""
    slot: int | None = None
    active_until: float = 0
    answered_at: float = -math.inf
    early: set[asyncio.Task[Any]] = field(default_factory=set)  # its early requests in flight

    def renew(self) -> None:
        self.active_until = time.monotonic() + ACTIVE_SECONDS

    def retire(self) -> None:
        """Someone else may have its slot at once, though those idle for longer go first."""
        self.active_until -= ACTIVE_SECONDS


class SlotRequest(NamedTuple):
    """This describes a request that needs a slot."""

    model: str
    outline: Outline
    is_sent: bool = False  # then it may displace any chat that isn't being answered
    respects_seconds: float = ACTIVE_SECONDS  # else it leaves a chat alone so long after a reply


class SlotPool:
    """Its work depends on the slots and on the requests in flight, and not on who is present."""

    def __init__(self, count: int, cache_per_slot: bool) -> None:
        self.count, self._cache_per_slot = count, cache_per_slot
        self.replying: set[Lease] = set()
        self.early: dict[asyncio.Task[Any], Lease] = {}  # the oldest first
        self._holders: dict[int, Lease] = {}
        self._contents: dict[tuple[str, int], Contents] = {}  # by model and slot
        # Who has unsent text in each slot's cache, or under None in a cache that any slot may use.
        self._authors: dict[int | None, set[Lease | None]] = {}

    def room_for(self, lease: Lease | None) -> int:
        """Return how many early requests it may have in flight."""
        free = self.count - len(self.replying) - len(self.early) + len(lease.early if lease else ())
        if free <= 0 or not self._cache_per_slot:  # a further draft leaves one slot free
            return max(0, min(free, 1), min(free - 1, MOST_PARALLEL_DRAFTS))
        has_slot = (lease and lease.slot is not None) or len(self._holders) < self.count
        now = time.monotonic()
        return int(has_slot or any(each.active_until < now for each in self._displaceable()))

    def slot_for(self, lease: Lease, wanted: SlotRequest) -> int | None:
        """Return the slot for its next request: its own, or else the best that it may take."""
        if lease.slot is not None and lease.slot < self.count:
            return lease.slot
        now = time.monotonic()

        def rank(slot: int) -> tuple[bool, int, bool, int, float, float]:
            holder, shared = self._holders.get(slot), self._shared_parts(slot, wanted)
            # With time to warm it, an empty slot is better than another chat's system prompt.
            counts = wanted.is_sent or not holder or shared > wanted.outline.common_parts
            early, active_until = (len(holder.early), holder.active_until) if holder else (0, 0)
            # Last comes chance, so that two replicas of earlyfill don't both pick the first.
            is_free = not self._is_in_use(slot, lease, wanted, now)
            return is_free, shared * counts, not holder, -early, -active_until, random.random()

        slots = (s for s in range(self.count) if self._holders.get(s) not in self.replying)
        best = max(slots, key=rank, default=None)
        is_kept = best is None or (not wanted.is_sent and self._is_in_use(best, lease, wanted, now))
        return None if is_kept else best

    def claim(self, lease: Lease, wanted: SlotRequest) -> None:
        """Make room for its next request."""
        if not self._cache_per_slot:
            if self.early and len(self.replying) + len(self.early) > self.count:
                next(reversed(self.early.values())).preempt()
            return
        if (slot := self.slot_for(lease, wanted)) == lease.slot:
            return
        self.release(lease)
        if slot is not None:
            if holder := self._holders.get(slot):
                holder.preempt()
                holder.slot = None
            lease.slot, self._holders[slot] = slot, lease

    def contents(self, model: str, slot: int | None) -> list[Contents]:
        """Return what this slot has cached, or with None, what each has."""
        slots = range(self.count) if slot is None else [slot]
        return [self._contents[model, each] for each in slots if (model, each) in self._contents]

    def note_contents(self, model: str, lease: Lease, contents: Contents) -> None:
        if lease.slot is not None:
            self._contents[model, lease.slot] = contents

    def lose_cache(self, model: str | None = None) -> None:
        """Nothing is known to be cached of this model any more, or with None, of any."""
        for name, slot in [each for each in self._contents if model in (None, each[0])]:
            del self._contents[name, slot]
            if holder := self._holders.get(slot):
                holder.retire()
                holder.forget_cache()

    def erase(self, lease: Lease) -> None:
        for key in [each for each in self._contents if each[1] == lease.slot]:
            del self._contents[key]

    def release(self, lease: Lease) -> None:
        if lease.slot is not None:
            del self._holders[lease.slot]
        lease.slot = None

    def preempt_all(self) -> None:
        for lease in set(self.early.values()):
            lease.preempt()

    def start_early(self, lease: Lease, task: asyncio.Task[Any]) -> None:
        self.early[task] = lease
        lease.early.add(task)
        task.add_done_callback(self.end_early)

    def end_early(self, task: asyncio.Task[Any]) -> None:
        """The request has ended, or has become a reply."""
        if lease := self.early.pop(task, None):
            lease.early.remove(task)

    def note_unsent(self, lease: Lease, slot: int | None) -> None:
        self._authors.setdefault(slot, set()).add(lease)

    def note_overwritten(self, lease: Lease, slot: int | None) -> None:
        """A request has run to its end in this slot, and left only its own text there."""
        if slot in self._authors and slot is not None:
            self._authors[slot] &= {lease}

    def disown(self, lease: Lease, was_sent: bool) -> None:
        """Its message has ended. Text that was withdrawn may stay cached, and is now nobody's."""
        for authors in self._authors.values():
            if lease in authors:
                authors.remove(lease)
                authors.update([] if was_sent else [None])

    def holds_others_text(self, lease: Lease, slot: int | None) -> bool:
        places = self._authors if slot is None else (slot, None)
        return any(each is not lease for place in places for each in self._authors.get(place, ()))

    def _displaceable(self) -> list[Lease]:
        return [each for each in self._holders.values() if each not in self.replying]

    def _shared_parts(self, slot: int, wanted: SlotRequest) -> int:
        return self._outline(slot, wanted).shared_parts(wanted.outline)

    def _outline(self, slot: int, wanted: SlotRequest) -> Outline:
        contents = self._contents.get((wanted.model, slot))
        return contents.outline if contents else Outline()

    def _is_in_use(self, slot: int, lease: Lease, wanted: SlotRequest, now: float) -> bool:
        """Tell whether someone is typing in this slot, or would lose a chat that they just used."""
        if not (holder := self._holders.get(slot)):
            return False
        is_recent = holder.user != lease.user and now - holder.answered_at < wanted.respects_seconds
        outline = self._outline(slot, wanted)
        is_loss = is_recent and outline.chars_beyond(wanted.outline) > _SMALL_LOSS_CHARS
        return is_loss or holder.active_until > now
