"""This module turns a reply's tokens into pieces of text that are safe to send."""

from collections.abc import Callable, Sequence
from typing import Protocol

from ..stop_filter import StopFilter


class Decoder(Protocol):
    calls: int
    """This counts the calls to tools that the decoder has found."""
    chars_apart: int
    """This counts the characters of tool calls and thinking that were not returned as text."""

    @property
    def stopped(self) -> bool:
        """Tell whether the reply has reached a stop string."""

    def push(self, token: int) -> str: ...

    def flush(self) -> str: ...


class Detokenizer:
    """This decoder holds back half a character, and any ending that may grow into a stop string."""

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
        """Return all that is still held back, now that the reply has ended."""
        text = self._filter.push(self._pending_text()) + self._filter.flush()
        self._pending = []
        return text

    def _pending_text(self) -> str:
        return self._decode(self._context + self._pending)[len(self._decode(self._context)) :]
