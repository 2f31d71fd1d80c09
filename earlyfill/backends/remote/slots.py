"""Which conversation has which of an engine's slots."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass

_ACTIVE_SECONDS = 20  # after a key or a reply, a conversation counts as needing a slot


@dataclass(eq=False)
class SlotLease:
    """A conversation, as its replica sees it."""

    preempt: Callable[[], None]  # another conversation is taking the slot
    seen: float = 0
    slot: int | None = None
    replying: bool = False
    speculating: int = 0  # requests in flight

    @property
    def is_active(self) -> bool:
        return self.in_flight > 0 or time.monotonic() - self.seen < _ACTIVE_SECONDS

    @property
    def in_flight(self) -> int:
        return max(self.replying, self.speculating)  # an adopted draft is both

    def retire(self) -> None:
        """Someone else may have its slot at once, though those idle for longer go first."""
        self.seen -= _ACTIVE_SECONDS


class Slots:
    def __init__(self, count: int, cache_per_slot: bool) -> None:
        self.count = count
        self.leases: set[SlotLease] = set()
        self._cache_per_slot = cache_per_slot

    def has_room(self, lease: SlotLease | None = None) -> bool:
        return self.free_for(lease) > 0

    def free_for(self, lease: SlotLease | None) -> int:
        """Where each slot caches one prompt, everyone who is active needs one of their own."""
        others = self.leases - {lease}
        if self._cache_per_slot:
            return self.count - sum(max(each.is_active, each.in_flight) for each in others)
        return self.count - sum(each.in_flight for each in others)

    def assign(self, lease: SlotLease) -> None:
        """Give it the slot that it has, an empty one, or the longest idle. None if all reply."""
        for other in [each for each in self.leases - {lease} if each.speculating > 1]:
            if not self.has_room(lease):  # its parallel drafts have only borrowed their slots
                other.preempt()
        if lease.slot is not None and lease.slot < self.count:
            return
        lease.slot = None
        holders = {each.slot: each for each in self.leases if each.slot is not None}
        if empty := [slot for slot in range(self.count) if slot not in holders]:
            # At random, so that two replicas of earlyfill don't both pick the first.
            lease.slot = random.choice(empty)
        elif movable := [each for each in holders.values() if not each.replying]:
            idlest = min(movable, key=lambda each: (each.speculating, each.seen))
            idlest.preempt()
            lease.slot, idlest.slot = idlest.slot, None
