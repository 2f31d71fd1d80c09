"""This module keeps the total size of all caches under a limit."""

from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from ..metrics import Metrics
from ..text import shared_length
from .requests import Kind, SpeculativeRequest, Submission
from .runners.interface import Runner
from .sequence import Sequence

_TYPING_SECONDS = 10  # for this long after a key, a conversation isn't idle


class CacheMemory:
    """This counts the system prompt's cache and each sequence's in `used`, never above `limit`."""

    def __init__(
        self,
        runner: Runner[Any],
        system_prefix: list[int],
        limit: int,
        metrics: Metrics,
        drop_speculation: Callable[[Sequence], None],
    ) -> None:
        self.used = runner.size(len(system_prefix), 0)
        self._limit = limit
        self._for_replies = limit - self.used
        self._runner = runner
        self.system_prefix = system_prefix
        self._metrics = metrics
        self._drop_speculation = drop_speculation
        self._held: dict[Sequence, int] = {}
        self._reserved: dict[Sequence, int] = {}

    def admit(self, waiting: Iterable[Sequence]) -> Iterator[Sequence]:
        """Leave out replies that might not fit at full length, so a started one can finish."""
        replies = {each: each.request for each in waiting if isinstance(each.request, Submission)}
        self._reserved = {each: size for each, size in self._reserved.items() if each in replies}
        queued = (each for each in replies if each not in self._reserved)
        for sequence in sorted(queued, key=lambda each: replies[each].submitted):
            job = replies[sequence].job
            size = self._runner.size(job.prompt_length + job.max_tokens, sequence.shared)
            if sum(self._reserved.values()) + size > self._for_replies:
                break
            self._reserved[sequence] = size
        return (each for each in waiting if each in self._reserved or each not in replies)

    def unreserve(self, sequence: Sequence) -> None:
        self._reserved.pop(sequence, None)

    def grow(
        self, sequence: Sequence, size: int, kind: Kind, spared: Collection[Sequence], now: float
    ) -> bool:
        """Make room for a cache of `size` bytes. Return False if `kind` may not evict enough."""

        def fits() -> bool:
            return self.used - self._held.get(sequence, 0) + size <= self._limit

        if not fits():
            others = {*self._held} - {sequence, sequence.root, *spared, *self._reserved}
            for evict, victim in self._evictions(others, kind, now):
                if isinstance(victim.request, SpeculativeRequest):
                    self._drop_speculation(victim)
                evict(victim)
                if fits():
                    break
            else:
                return False
        self._hold(sequence, size)
        return True

    def trim(self, sequence: Sequence) -> None:
        """Free the part of a cache beyond the sequence's tokens, or their last checkpoint."""
        if sequence.cache is not None:
            sequence.roll_back(self._runner.truncate(sequence.cache, len(sequence.cached)))
            self._hold(sequence, self._runner.size(len(sequence.cached), sequence.shared))

    def release(self, sequence: Sequence) -> None:
        for branch in sequence.branches:  # they are counted without the pages that they share
            if branch.request:
                self._drop_speculation(branch)
            self.release(branch)
        sequence.branches = []
        self.used -= self._held.pop(sequence, 0)
        sequence.restart(self.system_prefix)

    def replace_system_prefix(self, tokens: list[int], waiting: Iterable[Sequence]) -> None:
        """Switch the system prompt, and free the useless caches that keep the old one alive."""
        common = shared_length(self.system_prefix, tokens)
        self.used += self._runner.size(len(tokens), 0)
        self.used -= self._runner.size(len(self.system_prefix), 0)
        self.system_prefix = tokens
        for each in {*self._held, *waiting}:
            if each.cache is None or (each.shared > common and not each.is_replying):
                if isinstance(each.request, SpeculativeRequest):
                    self._drop_speculation(each)
                self.release(each)

    def _hold(self, sequence: Sequence, size: int) -> None:
        self.used += size - self._held.get(sequence, 0)
        self._held[sequence] = size

    def _evictions(
        self, others: set[Sequence], kind: Kind, now: float
    ) -> Iterator[tuple[Callable[[Sequence], None], Sequence]]:
        """Yield drafts to evict, then idle caches. Only a reply may evict a cache in use."""

        def is_idle(sequence: Sequence) -> bool:
            rested = now - sequence.touched > _TYPING_SECONDS
            return not sequence.request and (rested or (kind != "draft" and not sequence.typing))

        oldest_first = sorted(others, key=lambda each: each.touched)
        if kind != "draft":
            yield from ((self._drop_draft, each) for each in oldest_first if each.holds_draft)
        yield from ((self._evict, each) for each in oldest_first if is_idle(each))
        if kind == "reply":
            yield from ((self._evict, each) for each in oldest_first if each in self._held)

    def _drop_draft(self, sequence: Sequence) -> None:
        self._metrics.evictions.labels("draft").inc()
        sequence.roll_back(sequence.draft_start)
        self.trim(sequence)

    def _evict(self, sequence: Sequence) -> None:
        self._metrics.evictions.labels("conversation").inc()
        self.release(sequence)


def longest_that_fits(runner: Runner[Any], system_prefix: int, limit: int, at_most: int) -> int:
    """Return the most tokens that one conversation can have beside the system prompt's cache."""
    room = limit - runner.size(system_prefix, 0)
    return bisect_right(range(1, at_most + 1), room, key=lambda length: runner.size(length, 0))
