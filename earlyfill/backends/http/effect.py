"""This module compares what a request reused with what early work had left for it."""

import math
from collections import Counter

from ...core import Usage
from .held import Held, Kind

_LOST_TOKENS, _TWIN_CHARS = 256, 64
_MISSES_TO_PAUSE = 2  # in a row
_FIRST_PAUSE, _LONGEST_PAUSE = 600, 8 * 3600
_RECENT_SECONDS = 120  # older work may have gone with its model, which is no fault of the work


class Effect:
    """This knows which kinds of warm-up haven't helped on one model."""

    def __init__(self) -> None:
        self._seconds_per_token = 0.0  # the slowest that a warm-up has shown
        self._misses = Counter[Kind]()
        self._paused_until: dict[Kind, float] = {}

    def is_paused(self, kind: Kind, now: float) -> bool:
        return now < self._paused_until.get(kind, -math.inf)

    def check(self, before: Held | None, after: Held, usage: Usage, seconds: float) -> list[Kind]:
        """Take note of a request that took so long, and return the kinds that now pause."""
        shared = before.prompt.shared_chars(after.prompt) if before else 0
        expected = before.tokens_in(after.prompt) if before else 0
        reused: float = expected if usage.reused_tokens is None else usage.reused_tokens
        # Only a piece is known to be new where the engine gives no count.
        if (after.piece_end or usage.reused_tokens is not None) and after.tokens - reused > 64:
            rate = seconds / (after.tokens - reused)
            self._seconds_per_token = max(self._seconds_per_token, rate)
        if not before or before.kind == "sent" or after.at - before.at > _RECENT_SECONDS + seconds:
            return []
        if usage.reused_tokens is None:  # with room for dense text and a busy machine
            computed = seconds / (self._seconds_per_token or math.inf)
            reused -= max(0, computed - (after.prompt.chars - shared))
        # An application with a clock in its system prompt sends a twin of each one that is warmed.
        lengths = before.prompt.start_chars, after.prompt.start_chars
        is_twin = shared < min(lengths) and max(lengths) - min(lengths) < _TWIN_CHARS
        if is_twin and after.kind == "sent" and not before.piece_end:
            return self._judge(["raw", "chat", "text"], before.tokens, reused, after.at)
        # That one rendered prompt goes on from another says nothing of the real request.
        if after.is_raw or not (before.kind == "text" or shared == before.prompt.chars):
            return []
        # If none of a rendered text is reused, the engine tokenises it otherwise than a chat.
        is_misspelt = before.is_raw and reused < _LOST_TOKENS
        if before.is_raw and not is_misspelt and before.kind == "text":
            self._misses["raw"] = 0
        return self._judge(["raw" if is_misspelt else before.kind], expected, reused, after.at)

    def _judge(self, kinds: list[Kind], expected: float, reused: float, now: float) -> list[Kind]:
        """Each further pause is twice as long, until such work has helped again."""
        if expected <= _LOST_TOKENS or self.is_paused(kinds[-1], now):
            return []
        is_miss = expected - reused > max(_LOST_TOKENS, expected / 2)
        for kind in kinds:
            self._misses[kind] = misses = (self._misses[kind] + 1) * is_miss
            if misses >= _MISSES_TO_PAUSE:
                pause = _FIRST_PAUSE * 2 ** min(misses - _MISSES_TO_PAUSE, 16)
                self._paused_until[kind] = now + min(pause, _LONGEST_PAUSE)
        return [each for each in kinds if self.is_paused(each, now)]
