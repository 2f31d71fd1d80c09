"""This module defines what a predictor is given, and what it answers."""

import math
import statistics
from collections import deque
from collections.abc import Awaitable, Callable
from typing import NamedTuple, TypeAlias

from ..core import Request

USUAL_GAP_SECONDS = 0.16  # between keys, until this typist has shown theirs
GONE_SECONDS = 3.0  # a longer silence is no stronger a sign: the typist may have left
_WORD_CHARS, _TWO_WORDS_CHARS = 20, 5  # the most, and the least


class Typing(NamedTuple):
    """This is what a predictor is told about the typing.

    Attributes:
        text: The text in the box. The request's last message ends with it.
        last_key: The time of the last key, on the event loop's clock.
        gap: This typist's median time between keys, in seconds.
        by_words: Whether the last edit added a whole word, as a phone's keyboard does.
        is_sent: Whether the user has sent it, and the request is on its way to us.
    """

    text: str
    last_key: float
    gap: float = USUAL_GAP_SECONDS
    by_words: bool = False
    is_sent: bool = False


class Ending(NamedTuple):
    """An ending is one way in which a message may end.

    Attributes:
        rest: What is still to be typed. It is empty if the text is sent as it stands.
        chance: The chance, from 0 to 1, that the text is sent with exactly this ending.
    """

    rest: str
    chance: float


Predictor: TypeAlias = Callable[[Request, Typing], Awaitable[list[Ending]]]


class Rhythm:
    """A rhythm learns how fast one person types."""

    def __init__(self) -> None:
        self._gaps = deque([USUAL_GAP_SECONDS] * 5, maxlen=41)
        self._last_key = -math.inf
        self._added = deque([0], maxlen=2)

    def key(self, now: float, added: int = 1) -> None:
        """An edit has made the text longer by `added` characters, which may be several keys."""
        if (gap := now - self._last_key) < GONE_SECONDS:
            self._gaps.append(max(gap / max(1, abs(added)), min(gap, USUAL_GAP_SECONDS), 0.01))
        self._last_key = now
        self._added.append(added)

    def typing(self, text: str, is_sent: bool = False) -> Typing:
        by_words = 1 < self._added[-1] <= _WORD_CHARS and sum(self._added) >= _TWO_WORDS_CHARS
        return Typing(text, self._last_key, statistics.median(self._gaps), by_words, is_sent)
