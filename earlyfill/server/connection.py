"""One WebSocket: frames in, calls on a conversation, frames out."""

import asyncio
from contextlib import suppress

from starlette.websockets import WebSocket, WebSocketDisconnect, WebSocketDisconnected

from ..errors import EarlyfillError
from ..protocol import (
    CLOSING_ERRORS,
    Cancel,
    ClientMessage,
    Delete,
    Error,
    Hello,
    Input,
    Submit,
    parse_client_message,
)
from ..session.conversation import Conversation, Peer
from ..session.directory import Directory
from ..session.preferences import Preferences
from .outbox import Outbox

_POLICY_VIOLATION = 1008


class Connection:
    def __init__(self, socket: WebSocket, directory: Directory) -> None:
        self._socket = socket
        self._directory = directory
        self._outbox = Outbox()
        self._joined: tuple[Peer, Conversation] | None = None
        self._refused = False

    async def serve(self) -> None:
        await self._socket.accept()
        halves = [asyncio.create_task(self._read()), asyncio.create_task(self._write())]
        try:
            ended, _ = await asyncio.wait(halves, return_when=asyncio.FIRST_COMPLETED)
            with suppress(WebSocketDisconnect, WebSocketDisconnected):
                await asyncio.gather(*ended)
        finally:
            for half in halves:
                half.cancel()
            if self._joined:
                self._directory.leave(*self._joined)

    async def _read(self) -> None:
        while (event := await self._socket.receive())["type"] == "websocket.receive":
            message = None
            try:
                if event.get("text") is None:
                    raise EarlyfillError("bad_message", "Send JSON in a text frame, not binary.")
                message = parse_client_message(event["text"])
                if not self._refused:
                    await self._handle(message)
            except EarlyfillError as error:
                self._refused |= error.code in CLOSING_ERRORS
                self._outbox.put(Error.of(error, message.id if type(message) is Submit else None))
            await self._outbox.wait_for_room()

    async def _write(self) -> None:
        while True:
            message = await self._outbox.get()
            await self._socket.send_text(message.model_dump_json())
            if isinstance(message, Error) and message.code in CLOSING_ERRORS:
                await self._socket.close(_POLICY_VIOLATION, message.code)
                return

    async def _handle(self, message: ClientMessage) -> None:
        if not self._joined:
            if not isinstance(message, Hello):
                raise EarlyfillError("bad_message", "Send hello first.")
            preferences = Preferences.negotiate(message, self._directory.services.settings)
            await self._join(preferences, message.session)
            return
        peer, conversation = self._joined
        if conversation.peer is not peer:
            return  # superseded, and about to be closed
        match message:
            case Input():
                conversation.edit(peer, message)
            case Submit():
                conversation.submit(peer, message)
            case Cancel():
                conversation.cancel(peer, message.id)
            case Delete():
                await asyncio.shield(self._directory.delete(conversation))
                await self._join(peer.preferences, None)
            case Hello():
                raise EarlyfillError("bad_message", "Send hello once. For a new chat, reconnect.")

    async def _join(self, preferences: Preferences, session: str | None) -> None:
        peer = Peer(self._outbox.put, preferences)
        self._joined = peer, await self._directory.join(peer, session)
