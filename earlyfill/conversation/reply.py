"""A reply that is being written."""

import asyncio
import time
from collections.abc import Callable, Iterator

from ..backends.interface import Outcome
from ..backends.output import Part, ReasoningSplitter
from ..protocol import Delta, Reasoning, ServerMessage, Submit
from ..text import shared_length
from .preferences import Preferences
from .stores.interface import StoredTurn


class Reply:
    """Outlives connections: whoever follows it gets it from the start."""

    def __init__(
        self, submit: Submit, position: int, system: str | None, asked: Preferences
    ) -> None:
        self.submit, self.position, self.system = submit, position, system
        self.mode = asked.mode
        self.sampling = asked.sampling(position, submit.reply_prefix)
        self.cancel = asyncio.Event()
        self._prefix = prefix = asked.prefix(submit.reply_prefix)  # goes out with the first text
        # The model is given the prefix without its trailing space, and usually writes that itself.
        self._space = prefix[len(prefix.rstrip()) :]
        self._splitter = ReasoningSplitter()
        self._written = {"reasoning": "", "delta": ""}
        self._follower: Callable[[ServerMessage], None] | None = None
        self._submitted = time.perf_counter()
        self._first_token_ms: float | None = None

    def follow(self, send: Callable[[ServerMessage], None]) -> None:
        if self._follower is None:  # a second replay would make the pieces add up wrongly
            self._follower = send
            for message in pieces(self.submit.id, *self._written.values()):
                send(message)

    def unfollow(self) -> None:
        self._follower = None

    def send(self, message: ServerMessage) -> None:
        if self._follower:
            self._follower(message)

    def write(self, text: str) -> None:
        repeated = shared_length(text, self._space)
        self._space = self._space[repeated:] if repeated == len(text) else ""
        text, self._prefix = self._prefix + text[repeated:], ""
        self._emit(self._splitter.push(text))

    def finish(self, outcome: Outcome, context: str, dropped_turns: int) -> StoredTurn:
        self.write("")
        self._emit(self._splitter.flush())
        ours = {"first_token_ms": self._first_token_ms, "dropped_turns": dropped_turns}
        return StoredTurn(
            id=self.submit.id,
            text=self.submit.text,
            context=context,
            reasoning=self._written["reasoning"],
            reply=self._written["delta"],
            reason=outcome.reason,
            stats=outcome.stats.model_copy(update=ours),
        )

    def _emit(self, parts: list[Part]) -> None:
        for kind, text in parts:
            if self._first_token_ms is None:
                self._first_token_ms = round((time.perf_counter() - self._submitted) * 1000, 2)
            self._written[kind] += text
            self.send((Delta if kind == "delta" else Reasoning)(id=self.submit.id, text=text))


def pieces(id: str, reasoning: str, reply: str) -> Iterator[ServerMessage]:
    """What has been written, for a client that starts from nothing."""
    if reasoning:
        yield Reasoning(id=id, text=reasoning)
    if reply:
        yield Delta(id=id, text=reply)
