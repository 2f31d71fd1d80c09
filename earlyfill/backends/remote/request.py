"""One request to an engine. Its text is held back until someone follows it."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing, suppress

from .dialects.interface import Call, Dialect, End, Piece
from .http import EngineError


class Request:
    def __init__(
        self, dialect: Dialect, call: Call, notify: Callable[[], None] = lambda: None
    ) -> None:
        self.call = call
        self.pieces: list[Piece] = []
        self.end: End | None = None
        self.error: EngineError | None = None
        self._dialect = dialect
        self._follower: Callable[[Piece], None] = lambda _: notify()
        self.task = asyncio.create_task(self._run())

    @property
    def is_usable(self) -> bool:
        return not (self.error or self.task.cancelling())

    def follow(self, follower: Callable[[Piece], None]) -> None:
        self._follower = follower
        for piece in self.pieces:
            follower(piece)

    async def result(self) -> End:
        await asyncio.wait([self.task])
        if not self.end:
            raise self.error or EngineError("was cut off")
        return self.end

    def abort(self) -> None:
        if not self.task.cancelling():
            self._follower = lambda _: None
            self.task.cancel()

    async def _run(self) -> None:
        echo = (
            len(self.call.messages[-1]["content"])
            if self.call.sampling.prefix and self._dialect.echoes_prefix
            else 0
        )
        try:
            async with aclosing(self._dialect.stream(self.call)) as events:
                async for event in events:
                    if isinstance(event, End):
                        self.end = event
                        continue
                    # Half a surrogate pair is valid in JSON, and nowhere after it.
                    if text := event.text[echo:].encode(errors="replace").decode():
                        self.pieces.append(event._replace(text=text))
                        self._follower(self.pieces[-1])
                    echo = max(0, echo - len(event.text))
        except EngineError as error:
            self.error = error
        except (AttributeError, LookupError, TypeError):
            self.error = EngineError("sent an answer of an unknown shape")
        except asyncio.CancelledError:
            with suppress(EngineError, TimeoutError):
                await asyncio.wait_for(self._dialect.abort(self.call), 1)
            raise
