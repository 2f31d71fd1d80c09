"""This module keeps the early requests that are running on one engine out of replies' way."""

import asyncio
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from ..fingerprint import Fingerprint
from ..interface import MOST_PARALLEL_DRAFTS
from .cache import EngineCache
from .held import Held, Lease
from .plan import SHORT_CHARS

_CONTESTED_SECONDS = 24 * 3600


class Flight(NamedTuple):
    held: Held
    slot: int
    is_lossy: bool  # a request that waited for it would gain nothing by that
    preempt: Callable[[], None]


class Flights:
    def __init__(self, cache: EngineCache, drops_aborted: bool) -> None:
        self._cache, self._drops_aborted = cache, drops_aborted
        self.running: dict[asyncio.Task[Any], Flight] = {}  # the oldest first

    def room_for(self, lease: Lease | None) -> int:
        """Return how many early requests it may have in flight."""
        taken = len(self._cache.replying) + len(self.running) - (lease.early if lease else 0)
        free, most = self._cache.slots - taken, 1 if self._cache.has_slots else MOST_PARALLEL_DRAFTS
        return max(0, min(free, 1), min(free - 1, most))  # a further draft leaves one slot free

    def start(self, task: asyncio.Task[Any], flight: Flight) -> None:
        self.running[task] = flight
        flight.held.lease.early += 1
        task.add_done_callback(self.end)

    def end(self, task: asyncio.Task[Any]) -> None:
        """The request has ended, or has become a reply."""
        if flight := self.running.pop(task, None):
            flight.held.lease.early -= 1

    async def make_way(self, sent: Fingerprint, slot: int | None) -> None:
        """End the early work that is in a sent request's way, and wait for any that it needs.

        An engine skips a busy slot, so a request that didn't wait would land on a cold one.
        """
        if not self._cache.has_slots:
            if self.running and len(self._cache.replying) + len(self.running) > self._cache.slots:
                next(reversed(self.running.values())).preempt()
            return
        awaited = []
        for task, (held, at, is_lossy, preempt) in list(self.running.items()):
            shared, is_text = held.prompt.shared_chars(sent), held.kind == "text"
            slack = max(SHORT_CHARS, shared * self._drops_aborted)
            is_needed = not is_lossy and (held.prompt.chars_beyond(sent) < slack or is_text)
            is_in_slot = at == slot or slot is None
            if not (is_needed and is_in_slot) and (is_in_slot or not is_text):
                preempt()
                if not is_text:
                    self._cache.contested_until = time.monotonic() + _CONTESTED_SECONDS
            if is_in_slot and (is_needed or (self._cache.slots > 1 and shared >= SHORT_CHARS)):
                awaited.append(task)
        if awaited:
            await asyncio.wait(awaited)

    def preempt_all(self) -> None:
        for flight in list(self.running.values()):
            flight.preempt()
