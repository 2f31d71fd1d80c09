"""An engine can't interrupt a warm-up, so a long one is cut into pieces that are quick."""

import math
import re

_LEAST_CHARS, _FIRST_CHARS, _MOST_CHARS = 96, 384, 16_384
_SLOWER = 0.6  # of the last piece's throughput
# Ollama before 0.30 saves a hybrid's state after the first batch of 512 tokens, and then after
# each that ends 1,664 or more past the last. These aim between those bounds, as tokens are guessed.
_FIRST_TOKENS, _SPAN_TOKENS = (32, 500), (1720, 1856, 2000)
_TOKEN = re.compile(r"<\|\w+\|>|[^\W\d]{1,8}|\S")


class PieceSizer:
    """This sizes the pieces for one engine by its measured throughput.

    A smaller piece can be the slower one, since some kernels take a faster path from 64 rows on.
    """

    def __init__(self, seconds: float) -> None:
        self.chars, self._seconds = _FIRST_CHARS, seconds
        self._last = 0, math.inf  # a piece's characters and seconds
        self._least, self._seconds_below = _LEAST_CHARS, math.inf  # a smaller piece took this long

    def end_of_next(self, text: str, start: int, least: int = 0) -> int:
        """Return where the piece from `start` ends. It leaves no remainder of a slow size."""
        left, chars = len(text) - start, max(self.chars, least)
        is_last = left < chars + max(self._least, chars // 4)
        return len(text) if is_last else _before_space(text, start + chars)

    def record(self, chars: int, seconds: float, overhead: float = 0) -> None:
        """The `overhead` is a request's time outside the slot. It should stay a small share."""
        if chars < 0.8 * self.chars:  # a remainder tells more of the overhead than of the engine
            return
        (last_chars, last_seconds), self._last = self._last, (chars, seconds)
        has_slowed = chars / seconds < _SLOWER * last_chars / last_seconds
        if chars < last_chars and seconds > max(last_seconds, self._seconds) and has_slowed:
            self._least, self._seconds_below = last_chars, seconds
        elif seconds > 0.8 * self._seconds_below:  # so it was only a bad moment, or a longer prompt
            self._least, self._seconds_below = _LEAST_CHARS, math.inf
        wanted = max(self._seconds, min(10 * overhead, 1))
        paced = int(min(max(chars * wanted / seconds, min(chars, self.chars) / 2), 4 * chars))
        self.chars = min(max(paced, self._least), _MOST_CHARS)


def end_at_checkpoint(text: str, start: int) -> int:
    """Return where a piece must end to leave a checkpoint, or `start` if the rest is too short."""
    places = [each.start() for each in _TOKEN.finditer(text, start)]
    least, usual, most = _SPAN_TOKENS
    if start:
        tokens = min(len(places) // spans, most) if (spans := len(places) // least) else 0
    else:  # the first one is sized so that the last ends where the text does
        spans = max(0, len(places) - _FIRST_TOKENS[0]) // least
        tokens = min(max(len(places) - usual * spans, _FIRST_TOKENS[0]), _FIRST_TOKENS[1])
    if tokens >= len(places):
        return len(text)
    return _before_space(text, places[tokens] - 1) if tokens else start


def _before_space(text: str, at: int) -> int:
    """Such a cut splits no token, so the next piece has nothing to roll back."""
    space = re.compile(r"(?<=\S) ").search(text, at, at + 64)
    return space.start() if space else at
