"""Who has been using the engine."""

import math

_MEMORY_SECONDS = 3.0


class Meter:
    """The share of recent time that was spent on something. Any thread may read it."""

    def __init__(self) -> None:
        self._last = 0.0, 0.0  # a time, and the share then

    def read(self, now: float) -> float:
        then, share = self._last
        return share * math.exp(min(0, then - now) / _MEMORY_SECONDS)

    def add(self, now: float, seconds: float, count: int = 1) -> None:
        """With a `count` of things at once, the share becomes their average number."""
        self._last = now, self.read(now) - count * math.expm1(-seconds / _MEMORY_SECONDS)
