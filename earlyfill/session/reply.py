"""A reply that is being written."""

import asyncio
import time
from collections.abc import Callable

from ..backends.interface import Outcome
from ..protocol import Delta, Mode, ServerMessage, Submit
from ..store.interface import StoredTurn


class Reply:
    """Outlives connections: whoever follows it gets it from the start."""

    def __init__(self, submit: Submit, mode: Mode) -> None:
        self.submit = submit
        self.mode = mode
        self.cancel = asyncio.Event()
        self._pieces: list[str] = []
        self._follower: Callable[[ServerMessage], None] | None = None
        self._submitted = time.perf_counter()
        self._first_token_ms: float | None = None

    def follow(self, send: Callable[[ServerMessage], None]) -> None:
        if self._follower is None:  # a second replay would make the pieces add up wrongly
            self._follower = send
            if self._pieces:
                send(Delta(id=self.submit.id, text="".join(self._pieces)))

    def unfollow(self) -> None:
        self._follower = None

    def send(self, message: ServerMessage) -> None:
        if self._follower:
            self._follower(message)

    def write(self, text: str) -> None:
        if not self._pieces:
            self._first_token_ms = round((time.perf_counter() - self._submitted) * 1000, 2)
        self._pieces.append(text)
        self.send(Delta(id=self.submit.id, text=text))

    def as_turn(self, outcome: Outcome) -> StoredTurn:
        return StoredTurn(
            id=self.submit.id,
            text=self.submit.text,
            reply="".join(self._pieces),
            reason=outcome.reason,
            stats=outcome.stats.model_copy(update={"first_token_ms": self._first_token_ms}),
        )
