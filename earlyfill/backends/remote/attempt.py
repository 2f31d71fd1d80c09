"""One request on its way to an engine: maybe as a draft first, and then through the replicas."""

import asyncio
from dataclasses import dataclass, replace

from ...core.events import Adoption, Finish, Piece, Usage
from ...core.messages import Text
from ...core.request import Request
from ..interface import Control, Emit


@dataclass(eq=False)
class Attempt:
    request: Request
    control: Control
    emit: Emit
    draft: asyncio.Task[Finish] | None = None  # if it was sent before the submit
    sent: float | None = None  # if it was sent after it: when
    text: str = ""
    has_written: bool = False
    was_prefilled: bool = False  # whether the engine was done with the prompt at the submit

    @property
    def is_held(self) -> bool:
        return not (self.control.submitted.done() or self.control.cancelled.done())

    def give_up(self) -> None:
        """Unless it has been submitted meanwhile."""
        if self.is_held:
            self.control.cancel()

    def receive(self, piece: Piece) -> None:
        self.has_written = True
        self.was_prefilled |= self.is_held
        self.text += piece.text if isinstance(piece, Text) else ""
        self.emit(piece)

    def with_timings(self, usage: Usage) -> Usage:
        if self.sent is not None:
            queue_ms = round((self.sent - self.control.submitted.result()) * 1000, 2)
            return replace(usage, adoption="none", queue_ms=queue_ms)
        # A draft that had no text yet was prefilled partly before the submit, and partly after.
        prefill_ms = 0.0 if self.was_prefilled else None
        adoption: Adoption = "whole" if self.draft else "none"
        return replace(usage, adoption=adoption, queue_ms=0.0, prefill_ms=prefill_ms)
