"""A connection reads one WebSocket's frames, calls its chat, and writes the answers."""

import asyncio
import time
from contextlib import ExitStack, suppress

from starlette.websockets import WebSocket, WebSocketDisconnect, WebSocketDisconnected

from ... import protocol as wire
from ...errors import ClosingError, EarlyfillError
from ...limits import RateLimit
from .admission import Admission
from .chat import Chat
from .outbox import Outbox
from .tokens import expired

_POLICY_VIOLATION, _TRY_AGAIN_LATER = 1008, 1013
_FAREWELL_SECONDS = 2  # for the last error to reach a client that may not be reading
_GREETING_SECONDS = 30  # for the sign-in hooks and the store together
_TRIAL_SECONDS = 600  # a trial also has its history computed


class Connection:
    def __init__(self, socket: WebSocket, admission: Admission) -> None:
        self._socket = socket
        self._admission = admission
        self._outbox = Outbox(admission.settings.reader_buffer)
        self._chat: Chat | None = None
        self._held = ExitStack()
        # Keys have a limit of their own, so that a flood of them can't get a submit refused.
        self._keys = RateLimit(admission.settings.messages_per_second)
        self._commands = RateLimit(admission.settings.messages_per_second)
        self._complaints = RateLimit(1, burst_seconds=1)

    async def serve(self) -> None:
        await self._socket.accept()
        writing = asyncio.create_task(self._write())
        tasks = [writing, *map(asyncio.create_task, (self._read(), self._outbox.ended.wait()))]
        try:
            with self._held:  # it counts toward the limits for as long as it holds memory
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                if self._outbox.ended.is_set():
                    await asyncio.wait([writing], timeout=_FAREWELL_SECONDS)
            await asyncio.gather(*done)
        finally:
            for task in tasks:
                task.cancel()
            if self._chat:
                self._chat.leave()

    def _send(self, message: wire.ServerMessage) -> None:
        if isinstance(message, wire.Error) and message.code in wire.CLOSING_ERRORS:
            self._outbox.end(message)
        else:
            self._outbox.put(message)

    async def _write(self) -> None:
        code = ""
        with suppress(WebSocketDisconnect, WebSocketDisconnected):
            while message := await self._outbox.get():
                if isinstance(message, wire.Error):
                    code = message.code
                    self._admission.metrics.errors.labels(code).inc()
                await self._socket.send_text(message.model_dump_json())
            is_passing = code in ("overloaded", "rate_limited")
            await self._socket.close(_TRY_AGAIN_LATER if is_passing else _POLICY_VIOLATION, code)

    async def _read(self) -> None:
        try:
            self._held.enter_context(self._admission.everyone.counting())
            deadline = asyncio.get_running_loop().time() + self._admission.settings.hello_seconds
            while True:
                await self._read_one(None if self._chat else deadline)
        except TimeoutError:
            self._outbox.end(wire.Error(code="bad_message", message="Send hello as you connect."))
        except ClosingError as error:
            self._outbox.end(wire.Error.of(error))
        except (WebSocketDisconnect, WebSocketDisconnected):
            pass

    async def _read_one(self, deadline: float | None) -> None:
        async with asyncio.timeout_at(deadline):
            await asyncio.sleep(0)  # frames that are already here would never let others run
            event = await self._socket.receive()
        if event["type"] != "websocket.receive" or self._outbox.ended.is_set():
            raise WebSocketDisconnect
        message = None
        try:
            if event.get("text") is None:
                raise EarlyfillError("bad_message", "Send JSON in a text frame, not binary.")
            message = wire.parse_client_message(event["text"])
            if (self._keys if isinstance(message, wire.Input) else self._commands).allows():
                await self._handle(message)
            else:
                await self._handle_excess(message)
        except ClosingError:
            raise
        except EarlyfillError as error:
            if isinstance(message, wire.Submit) and self._chat:
                self._chat.refuse(message, error)
            else:
                id = message.id if isinstance(message, wire.Submit | wire.List) else None
                self._send(wire.Error.of(error, id))

    async def _handle_excess(self, message: wire.ClientMessage) -> None:
        limit = self._admission.settings.messages_per_second
        if isinstance(message, wire.Delete):  # it has no id, so a refusal would look like a key's
            await asyncio.sleep(1 / limit)
            await self._handle(message)
        elif not isinstance(message, wire.Input) or self._complaints.allows():
            raise EarlyfillError("rate_limited", f"Send at most {limit} messages a second.")

    async def _handle(self, message: wire.ClientMessage) -> None:
        if not self._chat:
            if not isinstance(message, wire.Hello):
                raise EarlyfillError("bad_message", "Send hello first.")
            try:
                async with asyncio.timeout(_TRIAL_SECONDS if message.trial else _GREETING_SECONDS):
                    await self._greet(message)
            except TimeoutError:
                raise ClosingError("backend_error", "The chat didn't open. Try again.") from None
            return
        user = self._chat.client.user
        if user and user.expires is not None and time.time() >= user.expires:
            raise expired()
        match message:
            case wire.Input():
                self._chat.edit(message)
            case wire.Submit():
                self._chat.submit(message)
            case wire.Cancel():
                self._chat.cancel(message)
            case wire.List():
                self._chat.list_conversations(message.id)
            case wire.Delete():
                await self._chat.delete()
            case wire.Hello():
                raise EarlyfillError("bad_message", "Send hello once. For a new chat, reconnect.")

    async def _greet(self, hello: wire.Hello) -> None:
        user, system = await self._admission.identify(self._socket, hello)
        chat = Chat(self._admission.registry, self._send, hello, user, system)
        with ExitStack() as counted:
            if user:
                counted.enter_context(self._admission.by_user.counting(chat.client.owner))
            await chat.join(hello)
            self._chat = chat
            self._held.push(counted.pop_all())
