"""Turns a reply's tokens into pieces of text that are safe to send."""

from collections.abc import Callable, Sequence
from typing import Protocol

from ..stop_filter import StopFilter


class Decoder(Protocol):
    calls: int
    """How many calls to tools it has found."""
    chars_apart: int
    """What the model has written of those and of its thinking, if it doesn't return that."""

    @property
    def stopped(self) -> bool:
        """Whether it has met a stop string."""

    def push(self, token: int) -> str: ...

    def flush(self) -> str: ...


class Detokenizer:
    """Holds back half a character, and any ending that may grow into a stop string."""

    calls = chars_apart = 0

    def __init__(
        self,
        decode: Callable[[Sequence[int]], str],
        stop: Sequence[str] = (),
        after: Sequence[int] = (),
        begun: str = "",
    ) -> None:
        self._decode = decode
        self._filter = StopFilter(stop, begun)
        self._context = list(after)  # decoded already; a token's text can depend on them
        self._pending: list[int] = []

    @property
    def stopped(self) -> bool:
        return self._filter.stopped

    def push(self, token: int) -> str:
        self._pending.append(token)
        text = self._pending_text()
        if not text or text.endswith("\ufffd"):
            return ""
        self._context, self._pending = self._pending, []
        return self._filter.push(text)

    def flush(self) -> str:
        """All that is still held back, now that the reply has ended."""
        text = self._filter.push(self._pending_text()) + self._filter.flush()
        self._pending = []
        return text

    def _pending_text(self) -> str:
        return self._decode(self._context + self._pending)[len(self._decode(self._context)) :]
