"""The messages that wait to be sent on one connection."""

import asyncio
from collections import deque

from ..protocol import Delta, ServerMessage, Status

_ROOM = 64  # with this many unsent, the client's next message isn't read until it catches up


class Outbox:
    """Putting never waits, so a slow reader can't stall the engine. Merging keeps it short."""

    def __init__(self) -> None:
        self._messages: deque[ServerMessage] = deque()
        self._has_messages = asyncio.Event()
        self._has_room = asyncio.Event()

    def put(self, message: ServerMessage) -> None:
        last = self._messages[-1] if self._messages else None
        if isinstance(message, Delta) and isinstance(last, Delta) and last.id == message.id:
            self._messages[-1] = Delta(id=last.id, text=last.text + message.text)
        elif isinstance(message, Status) and isinstance(last, Status):
            self._messages[-1] = message
        else:
            self._messages.append(message)
        self._has_messages.set()

    async def get(self) -> ServerMessage:
        while not self._messages:
            self._has_messages.clear()
            await self._has_messages.wait()
        self._has_room.set()
        return self._messages.popleft()

    async def wait_for_room(self) -> None:
        while len(self._messages) >= _ROOM:
            self._has_room.clear()
            await self._has_room.wait()
