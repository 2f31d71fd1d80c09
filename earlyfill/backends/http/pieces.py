"""An engine can't interrupt a warm-up, so a long one is cut into pieces that are quick."""

import math

_PIECE_SECONDS = 0.3  # a submit may have to wait for the piece in flight
_UNHURRIED_SECONDS = 1.5  # if that submit needs the same piece, each request's overhead counts more
_LEAST_CHARS, _FIRST_CHARS, _MOST_CHARS = 96, 384, 16_384
_SLOWER = 0.6  # of the last piece's throughput


class PieceSizer:
    """This sizes the pieces for one engine by its measured throughput.

    A smaller piece can be the slower one, since some kernels take a faster path from 64 rows on.
    """

    def __init__(self, is_unhurried: bool = False) -> None:
        self.chars = _FIRST_CHARS
        self._seconds = _UNHURRIED_SECONDS if is_unhurried else _PIECE_SECONDS
        self._last = 0, math.inf  # a piece's characters and seconds
        self._least, self._seconds_below = _LEAST_CHARS, math.inf  # a smaller piece took this long

    def end_of_next(self, text: str, start: int) -> int:
        """Return where the piece from `start` ends. It leaves no remainder of a slow size."""
        left, chars = len(text) - start, self.chars
        if left < chars + max(self._least, chars // 4):
            return len(text)
        # A cut before a space splits no token, so the next piece has nothing to roll back.
        space = text.find(" ", start + chars, start + chars + 32)
        return start + chars if space < 0 else space

    def record(self, chars: int, seconds: float) -> None:
        if chars < 0.8 * self.chars:  # a remainder tells more of the overhead than of the engine
            return
        (last_chars, last_seconds), self._last = self._last, (chars, seconds)
        has_slowed = chars / seconds < _SLOWER * last_chars / last_seconds
        if chars < last_chars and seconds > max(last_seconds, self._seconds) and has_slowed:
            self._least, self._seconds_below = last_chars, seconds
        elif seconds > 0.8 * self._seconds_below:  # so it was only a bad moment, or a longer prompt
            self._least, self._seconds_below = _LEAST_CHARS, math.inf
        paced = int(chars * min(max(self._seconds / seconds, 0.5), 4))
        self.chars = min(max(paced, self._least), _MOST_CHARS)
