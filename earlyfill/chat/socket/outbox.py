"""An outbox has the messages that wait to be sent on one connection."""

import asyncio
from collections import deque

from ...protocol import Delta, Draft, Error, Reasoning, ServerMessage, Status

_FRAME_CHARS = 100  # what a message counts for, besides its text
# A resumed reply comes as a few messages that may each be over the limit, with no reader at fault.
_LARGE_MESSAGES = 8
_TOO_SLOW = Error(code="overloaded", message="Read faster. Reconnect to resume the chat.")


class Outbox:
    """Putting never waits, so a slow reader can't stall the engine. Merging keeps it short."""

    def __init__(self, limit: int) -> None:
        self.ended = asyncio.Event()
        self._limit = limit
        self._chars = 0
        self._messages: deque[tuple[ServerMessage, int]] = deque()  # with what each counts for
        self._has_messages = asyncio.Event()

    def put(self, message: ServerMessage) -> None:
        if self.ended.is_set():
            return
        if self._chars > self._limit:
            self._messages.clear()
            self.end(_TOO_SLOW)
            return
        last = self._messages[-1][0] if self._messages else None
        size = len(getattr(message, "text", ""))
        size += len(message.reasoning + message.reply) if isinstance(message, Draft) else 0
        if (
            isinstance(last, Delta | Reasoning)
            and isinstance(message, type(last))
            and last.id == message.id
        ):
            message = last.model_copy(update={"text": last.text + message.text})
            merged = self._messages.pop()[1]
        elif isinstance(message, Status) and isinstance(last, Status):
            merged = self._messages.pop()[1]
        else:
            merged, size = 0, size + _FRAME_CHARS
        size = min(size, max(1, self._limit // _LARGE_MESSAGES))
        self._chars += size
        self._messages.append((message, merged + size))
        self._has_messages.set()

    def end(self, error: Error) -> None:
        """Make this the last message."""
        if not self.ended.is_set():
            self._messages.append((error, 0))
            self._has_messages.set()
            self.ended.set()

    async def get(self) -> ServerMessage | None:
        """Return the next message, or None after the last."""
        while not self._messages and not self.ended.is_set():
            self._has_messages.clear()
            await self._has_messages.wait()
        if not self._messages:
            return None
        message, size = self._messages.popleft()
        self._chars -= size
        return message
