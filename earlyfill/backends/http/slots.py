"""A pool knows what each of an engine's slots holds, since when, and who may displace it."""

import asyncio
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..interface import MOST_PARALLEL_DRAFTS

_ACTIVE_SECONDS = 20  # after a key or a reply, a conversation keeps its slot from others' typing


@dataclass(eq=False)
class Lease:
    """A lease is one text box's claim on an engine."""

    preempt: Callable[[], None]  # another conversation needs its room
    slot: int | None = None
    active_until: float = 0
    early: set[asyncio.Task[Any]] = field(default_factory=set)  # its early requests in flight

    def renew(self) -> None:
        self.active_until = time.monotonic() + _ACTIVE_SECONDS

    def retire(self) -> None:
        """Someone else may have its slot at once, though those idle for longer go first."""
        self.active_until -= _ACTIVE_SECONDS


class SlotPool:
    """Its work depends on the slots and on the requests in flight, and not on who is present."""

    def __init__(self, count: int, cache_per_slot: bool) -> None:
        self.count, self._cache_per_slot = count, cache_per_slot
        self.replying: set[Lease] = set()
        self.early: dict[asyncio.Task[Any], Lease] = {}  # the oldest first
        self._holders: dict[int, Lease] = {}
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

    def claim(self, lease: Lease) -> None:
        """Make room for its next request, in the slot that it has, an empty one, or the idlest."""
        if not self._cache_per_slot:
            if self.early and len(self.replying) + len(self.early) > self.count:
                next(reversed(self.early.values())).preempt()
            return
        if lease.slot is not None and lease.slot < self.count:
            return
        self.release(lease)
        if empty := [slot for slot in range(self.count) if slot not in self._holders]:
            # At random, so that two replicas of earlyfill don't both pick the first.
            lease.slot = random.choice(empty)
        elif others := self._displaceable():
            idlest = min(others, key=lambda each: (len(each.early), each.active_until))
            idlest.preempt()
            lease.slot, idlest.slot = idlest.slot, None
        if lease.slot is not None:
            self._holders[lease.slot] = lease

    def release(self, lease: Lease) -> None:
        if lease.slot is not None:
            del self._holders[lease.slot]
        lease.slot = None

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
