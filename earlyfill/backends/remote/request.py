"""One request to an engine. Its text is held back until someone follows it."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing, suppress

from .dialect import Call, Dialect, End, Piece
from .http import EngineError


class Request:
    def __init__(self, dialect: Dialect, call: Call, notify: Callable[[], None]) -> None:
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

    def abort(self) -> None:
        if not self.task.cancelling():
            self._follower = lambda _: None
            self.task.cancel()

    async def _run(self) -> None:
        try:
            async with aclosing(self._dialect.stream(self.call)) as events:
                async for event in events:
                    if isinstance(event, End):
                        self.end = event
                    else:
                        # Half a surrogate pair is valid in JSON, and nowhere after it.
                        piece = event._replace(text=event.text.encode(errors="replace").decode())
                        self.pieces.append(piece)
                        self._follower(piece)
        except EngineError as error:
            self.error = error
        except (AttributeError, LookupError, TypeError):
            self.error = EngineError("sent an answer of an unknown shape")
        except asyncio.CancelledError:
            with suppress(EngineError, TimeoutError):
                await asyncio.wait_for(self._dialect.abort(self.call), 1)
            raise
