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

    def add(self, now: float, seconds: float) -> None:
        self._last = now, self.read(now) - math.expm1(-seconds / _MEMORY_SECONDS)
