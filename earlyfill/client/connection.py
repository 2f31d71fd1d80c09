"""This module holds one conversation over a WebSocket."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext, suppress
from typing import Any

import websockets

from ..errors import EarlyfillError
from ..protocol import (
    CLOSING_ERRORS,
    VERSION,
    Cancel,
    ClientMessage,
    Delete,
    Delta,
    Done,
    Draft,
    Error,
    Hello,
    Input,
    Mode,
    Options,
    Ready,
    Reasoning,
    ServerMessage,
    Status,
    Submit,
    Trial,
    parse_server_message,
)
from ..text import shared_length
from .drafts import Drafts
from .reply import Reply


class Client:
    """A client holds one conversation. Get one from `connect`."""

    ready: Ready
    """This holds the session, mode, limits and history, as they were on connecting."""

    def __init__(self, socket: websockets.ClientConnection) -> None:
        self.status = Status()
        """This holds the latest progress of the server's speculation."""
        self._socket = socket
        self._box = ""
        self._waiting_input: asyncio.Task[None] | None = None
        self._last_input: tuple[str, str | None, float] = "", None, 0  # with its time
        self._replies: dict[str, Reply] = {}
        self._drafts = Drafts([])
        self._readies: asyncio.Queue[Ready | Exception] = asyncio.Queue()
        self._failure: Exception = ConnectionError("The connection to earlyfill has closed.")

    async def input(self, text: str, *, replaces: str | None = None) -> None:
        """Tell the server what has been typed so far. In mode `off`, nothing is sent.

        Args:
            text: All the text in the box. Only what has changed is sent.
            replaces: The id of the earlier turn that this text is an edit of.

        Raises:
            EarlyfillError: The server has ended the connection with this error.
            ConnectionError: The connection has closed for another reason.
        """
        if self.ready.mode == "off" or len(text) > self.ready.limits.message_chars:
            return
        if not text:
            self._drafts.clear()
        self._last_input = text, replaces, time.monotonic()
        if not self.status.debounce_ms:
            self._cancel_input()
            await self._send_input(text, replaces)
        elif not self._waiting_input:
            self._waiting_input = asyncio.create_task(self._input_after_pause())

    async def submit(
        self,
        text: str,
        *,
        id: str | None = None,
        replaces: str | None = None,
        reply_prefix: str | None = None,
    ) -> Reply:
        """Send a message, and return its `Reply` without waiting for it.

        If the server refuses the message, it is the reply that raises the error.

        Args:
            text: The whole message.
            id: The turn's id, by default a random one. Sending an earlier id with the same text
                gets that reply again, and adds no turn.
            replaces: The id of an earlier turn. The new turn replaces it and all later ones.
            reply_prefix: Text that the reply must start with. The server accepts it only with
                --allow-client-prefix.

        Raises:
            ValueError: The id is malformed, or its reply is still arriving.
            EarlyfillError: The server has ended the connection with this error.
            ConnectionError: The connection has closed for another reason.
        """
        submit = Submit(
            id=uuid.uuid4().hex if id is None else id,
            text=text,
            replaces=replaces,
            reply_prefix=reply_prefix,
        )
        if submit.id in self._replies:
            raise ValueError("This client is already receiving a reply with that id.")
        reply = Reply(submit.id)
        shown = self._drafts.submit(submit, reply, is_busy=bool(self._replies))
        self._replies[submit.id] = reply
        self._empty_box()
        await self._send(submit.model_copy(update={"shown": shown}))
        return reply

    async def cancel(self, id: str) -> None:
        """Stop the reply with this `id`. Its text so far is stored, and its `done()` returns.

        Raises:
            EarlyfillError: The server has ended the connection with this error.
            ConnectionError: The connection has closed for another reason.
        """
        await self._send(Cancel(id=id))

    async def delete(self) -> None:
        """Erase the conversation, and go on in a new one. A running reply fails as `deleted`.

        Raises:
            EarlyfillError: The server couldn't erase it, and has ended the connection.
            ConnectionError: The connection has closed.
        """
        await self._begin(Delete())

    async def _input_after_pause(self) -> None:
        """Send the input once keys pause. One task serves a burst, to keep load tests cheap."""
        while True:
            text, replaces, typed = self._last_input
            if (left := typed + self.status.debounce_ms / 1000 - time.monotonic()) <= 0:
                break
            await asyncio.sleep(left)
        self._waiting_input = None
        with suppress(ConnectionError, EarlyfillError):  # the next call will raise it
            await self._send_input(text, replaces)

    def _cancel_input(self) -> None:
        if self._waiting_input:
            self._waiting_input.cancel()
            self._waiting_input = None

    def _empty_box(self) -> None:
        self._cancel_input()
        self._drafts.clear()
        self._box, self.status = "", Status()

    async def _send_input(self, text: str, replaces: str | None) -> None:
        keep = shared_length(self._box, text)
        self._box = text
        await self._send(Input(keep=keep, text=text[keep:], replaces=replaces))

    async def _begin(self, message: Hello | Delete) -> None:
        self._empty_box()
        # A server that is full closes at once, and its reason is already on the way to the queue.
        with suppress(ConnectionError) if isinstance(message, Hello) else nullcontext():
            await self._send(message)
        answer = await self._readies.get()
        if isinstance(answer, Exception):
            raise answer
        self.ready = answer

    async def _send(self, message: ClientMessage) -> None:
        try:
            await self._socket.send(message.model_dump_json(exclude_none=True))
        except websockets.ConnectionClosed:
            raise self._failure from None

    async def _read(self) -> None:
        try:
            with suppress(websockets.ConnectionClosed):
                async for frame in self._socket:
                    self._dispatch(parse_server_message(frame))
        finally:
            self._cancel_input()
            self._readies.put_nowait(self._failure)
            self._fail_replies(self._failure)

    def _dispatch(self, message: ServerMessage | None) -> None:
        if isinstance(message, Done | Error):
            self._drafts.note_end(message)
        match message:
            case Ready():
                self._fail_replies(EarlyfillError("deleted", "The conversation was deleted."))
                self._drafts = Drafts([turn.id for turn in message.history])
                self._readies.put_nowait(message)
            case Draft():
                self._drafts.receive(message)
            case Status():
                self.status = message
            case Delta() if message.id in self._replies:
                self._replies[message.id]._receive(message)
            case Reasoning() if message.id in self._replies:
                self._replies[message.id].reasoning += message.text
            case Done() if message.id in self._replies:
                self._replies.pop(message.id)._receive(message)
            case Error():
                error = EarlyfillError(message.code, message.message, message.id)
                if message.id in self._replies:
                    self._replies.pop(message.id)._receive(error)
                elif message.code in CLOSING_ERRORS:
                    self._failure = error
                elif message.code == "backend_error" and hasattr(self, "ready") and not message.id:
                    self._failure = error  # a delete failed, which closes the connection
                elif not hasattr(self, "ready"):
                    self._readies.put_nowait(error)
                else:
                    self._box = ""  # an input was refused, so the next must carry the whole box

    def _fail_replies(self, error: Exception) -> None:
        while self._replies:
            self._replies.popitem()[1]._receive(error)


@asynccontextmanager
async def connect(
    url: str = "ws://127.0.0.1:8000/ws",
    *,
    session: str | None = None,
    token: str | None = None,
    mode: Mode | None = None,
    options: Options | None = None,
    drafts: bool = False,
    model: str | None = None,
    trial: Trial | None = None,
    **socket_options: Any,
) -> AsyncIterator[Client]:
    """Open a conversation. Use it with `async with`, which gives a `Client`.

    Args:
        url: The server's WebSocket.
        session: The `ready.session` of an earlier connection, to resume that conversation.
        token: The user's token, for a server with sign-in.
        mode: `off`, `prefill` or `draft`. The server lowers it to its own, which is the default.
        options: The sampling options for every reply.
        drafts: Whether to ask for each reply's start before the submit. Only a server with
            --send-drafts supplies it.
        model: One of the engine's models, for a server that has named none.
        trial: A history and a cache to begin with, for a server with --allow-trials.
        **socket_options: Arguments for `websockets.connect`.

    Raises:
        EarlyfillError: The server refused, as with the code `unauthorized` or `overloaded`.
        OSError: The server can't be reached, or closed the connection.
        websockets.WebSocketException: The address isn't a WebSocket, or refused the handshake.
    """
    socket_options.setdefault("max_size", None)  # `ready` carries the whole history
    async with websockets.connect(url, **socket_options) as socket:
        client = Client(socket)
        reading = asyncio.create_task(client._read())
        try:
            asked: dict[str, Any] = {"mode": mode, "options": options, "drafts": drafts or None}
            asked |= {"model": model, "trial": trial}
            await client._begin(Hello(protocol=VERSION, session=session, token=token, **asked))
            yield client
        finally:
            await socket.close()
            await reading
