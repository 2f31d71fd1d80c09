"""Limits on connections, and on how fast each may talk."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..errors import ClosingError

_BURST_SECONDS = 10  # a stalled network delivers many seconds of keys at once


class Headcount:
    """Connections, by a key such as their user."""

    def __init__(self, limit: int, code: str, refusal: str) -> None:
        self.open: Counter[str] = Counter()
        self._limit, self._code, self._refusal = limit, code, refusal

    @contextmanager
    def counting(self, key: str = "") -> Iterator[None]:
        if self.open[key] >= self._limit:
            raise ClosingError(self._code, self._refusal)
        self.open[key] += 1
        try:
            yield
        finally:
            self.open[key] -= 1
            if not self.open[key]:
                del self.open[key]


class RateLimit:
    """A token bucket."""

    def __init__(
        self,
        per_second: float,
        burst_seconds: float = _BURST_SECONDS,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._per_second, self._clock = per_second, clock
        self._left = self._burst = per_second * burst_seconds
        self._counted = clock()

    def allows(self) -> bool:
        before, self._counted = self._counted, self._clock()
        self._left = min(self._burst, self._left + (self._counted - before) * self._per_second)
        allowed = self._left >= 1
        self._left -= allowed
        return allowed
