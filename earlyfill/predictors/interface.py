"""What a predictor is given, and what it answers."""

import math
import statistics
from collections import deque
from collections.abc import Awaitable, Callable
from typing import NamedTuple, TypeAlias

from ..core import Request

USUAL_GAP_SECONDS = 0.16  # between keys, until this typist has shown theirs
GONE_SECONDS = 3.0  # a longer silence is no stronger a sign: the typist may have left


class Typing(NamedTuple):
    """The text in the box, which ends the request's last message, and how it was typed."""

    text: str
    last_key: float  # on the event loop's clock
    gap: float = USUAL_GAP_SECONDS  # this typist's median time between keys


class Ending(NamedTuple):
    """The chance that the final message is what was typed, followed by `rest`."""

    rest: str  # empty for "sent as it stands"
    chance: float


Predictor: TypeAlias = Callable[[Request, Typing], Awaitable[list[Ending]]]


class Rhythm:
    """How fast one person types."""

    def __init__(self) -> None:
        self._gaps = deque([USUAL_GAP_SECONDS] * 5, maxlen=41)
        self._last_key = -math.inf

    def key(self, now: float, count: int = 1) -> None:
        """`count` is for a client that tells of several keys at once."""
        if (gap := now - self._last_key) < GONE_SECONDS:
            self._gaps.append(max(gap / count, min(gap, USUAL_GAP_SECONDS)))
        self._last_key = now

    def typing(self, text: str) -> Typing:
        return Typing(text, self._last_key, statistics.median(self._gaps))
