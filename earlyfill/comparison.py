"""This module compares the waits of conversations with early work and of those held out from it."""

import hashlib
import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

LEAST_MESSAGES = 20  # in each group; with fewer, an interval would say next to nothing
KEPT_WAITS = 10_000
_Z = 1.96  # for a 95% interval


def is_held_out(name: bytes, share: float) -> bool:
    """Pick that share of all names, and the same ones on every replica."""
    return int.from_bytes(hashlib.sha256(name).digest()[:6]) < share * 2**48


class Estimate(NamedTuple):
    """These are seconds: a figure, and the ends of its 95% interval."""

    value: float
    low: float
    high: float

    def minus(self, other: "Estimate") -> "Estimate":
        """The two samples are independent, so their errors add as squares."""
        value = self.value - other.value
        below = math.hypot(self.value - self.low, other.high - other.value)
        above = math.hypot(self.high - self.value, other.value - other.low)
        return Estimate(value, value - below, value + above)


def quantile(ordered: Sequence[float], share: float) -> Estimate:
    """The interval is between two ranks, so it assumes nothing about the shape of the waits."""
    last = len(ordered) - 1
    rank, reach = share * last, _Z * math.sqrt(len(ordered) * share * (1 - share))
    below, above = ordered[math.floor(rank)], ordered[math.ceil(rank)]
    low, high = max(0, math.floor(rank - reach)), min(last, math.ceil(rank + reach))
    return Estimate(below + (above - below) * (rank % 1), ordered[low], ordered[high])


class Group:
    def __init__(self) -> None:
        self.messages = self.early = 0  # since the start; `early` ones gained from early work
        self.waits: deque[float] = deque(maxlen=KEPT_WAITS)


class Comparison:
    def __init__(self) -> None:
        self.treated, self.held_out = Group(), Group()
        self.failures = self.failures_in_a_row = 0  # typed messages that got an error
        self.last_status = 0

    def add_failure(self, status: int) -> None:
        self.failures, self.failures_in_a_row = self.failures + 1, self.failures_in_a_row + 1
        self.last_status = status

    def add(self, seconds: float, *, is_held_out: bool, was_early: bool) -> None:
        """Count a typed message, with its wait for the first text."""
        group = self.held_out if is_held_out else self.treated
        group.messages, group.early = group.messages + 1, group.early + was_early
        group.waits.append(seconds)
        self.failures_in_a_row = 0
