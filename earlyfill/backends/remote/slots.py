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
    speculating: bool = False

    @property
    def is_active(self) -> bool:
        return self.replying or self.speculating or time.monotonic() - self.seen < _ACTIVE_SECONDS

    def retire(self) -> None:
        """Someone else may have its slot at once, though those idle for longer go first."""
        self.seen -= _ACTIVE_SECONDS


class Slots:
    def __init__(self, count: int, cache_per_slot: bool) -> None:
        self.count = count
        self.leases: set[SlotLease] = set()
        self._cache_per_slot = cache_per_slot

    def has_room(self, lease: SlotLease | None = None) -> bool:
        """Where each slot caches one prompt, everyone who is active needs one of their own."""
        others = self.leases - {lease}
        if self._cache_per_slot:
            return sum(each.is_active for each in others) < self.count
        return sum(each.replying or each.speculating for each in others) < self.count

    def assign(self, lease: SlotLease) -> None:
        """Give it the slot that it has, an empty one, or the longest idle. None if all reply."""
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
