"""One submit, on its way through the replicas."""

import time
from collections.abc import Callable

from ...core.request import Chat
from ...protocol import Stats
from ..interface import Sampling
from ..output import CLOSE, OPEN
from .dialects.interface import End, Piece
from .request import Request


class Attempt:
    def __init__(self, chat: Chat, sampling: Sampling, write: Callable[[str], None]) -> None:
        self.chat, self.sampling = chat, sampling
        self.submitted = self.sent = time.monotonic()
        self.request: Request | None = None
        self.drafted: int | None = None  # pieces at hand, if a draft was adopted
        self.text = ""
        self.has_written = self._is_thinking = False
        self._write = write

    async def follow(self, request: Request) -> End:
        self.request = request
        request.follow(self._receive)
        return await request.result()

    def with_timings(self, counts: Stats, end: End | None) -> Stats:
        return counts.model_copy(
            update={
                "adoption": "none" if self.drafted is None else "whole",
                "queue_ms": round((self.sent - self.submitted) * 1000, 2),
                "prefill_ms": self._prefill_ms(end),
            }
        )

    def _prefill_ms(self, end: End | None) -> float | None:
        if self.drafted is None:
            return end.prefill_ms if end else None
        # A draft that had no text yet was prefilled partly before the submit, and partly after.
        return 0.0 if self.drafted else None

    def _receive(self, piece: Piece) -> None:
        if piece.is_reasoning and not self.text:
            self._write(piece.text if self._is_thinking else OPEN + piece.text)
            self._is_thinking = True
        elif not piece.is_reasoning:
            self._write(CLOSE + piece.text if self._is_thinking else piece.text)
            self.text, self._is_thinking = self.text + piece.text, False
        self.has_written = True
