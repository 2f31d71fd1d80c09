"""A limit on how often something happens."""

import time
from collections.abc import Callable

_BURST_SECONDS = 10  # a stalled network delivers many seconds of keys at once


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
