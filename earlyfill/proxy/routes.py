"""These are each API's routes and its hints, with their key, their limits and their errors."""

import asyncio
import gc
import logging
import re
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import ExitStack, aclosing, suppress
from functools import partial
from typing import TypeAlias

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route, WebSocketRoute
from starlette.types import Receive, Scope, Send
from starlette.websockets import WebSocket

from ..access import OriginMiddleware, has_key, is_key, is_remote
from ..backends.interface import Passed
from ..errors import EarlyfillError
from ..limits import RateLimit, Replies
from ..text import parse_json, parsed_size, shared_length
from ..wire import RESPONSES, WIRES
from ..wire.interface import AnswerPiece, Json, Wire
from .channels import HINT_BURST_SECONDS
from .envelopes import Envelopes
from .passing import may_pass
from .proxy import Post, Proxy

log = logging.getLogger(__name__)

_Endpoint: TypeAlias = Callable[[Request, Send, ExitStack], Awaitable[Response | None]]

SIGN_PATH = "/v1/warm"
_CHANNEL = "x-earlyfill-channel"
_BUSY_CHANNELS = 40  # all channels together may send as many hints as this many at their limit
_HINT_BYTES_A_SECOND = 64 * 2**20  # which takes a small part of a core to parse
_KEPT_BODIES = 8  # the bodies in flight may take the memory of so many of the largest
_SMALL_BODY = 2**18  # such a body is never refused for the size of others
_UPLOAD_SECONDS = 120
_UNCOLLECTED_BYTES = 48 * 2**20
_STATUSES = {
    **dict.fromkeys(("bad_message", "too_long"), 400),
    **{"unauthorized": 401, "forbidden": 403, "rate_limited": 429},
    **{"backend_error": 502, "overloaded": 503},
}


def api_routes(proxy: Proxy, replies: Replies) -> tuple[list[BaseRoute], Route]:
    """Return a route for each first segment of the APIs' paths, and one for any other path."""
    api = CORSMiddleware(
        _Api(proxy, replies),
        allow_origin_regex=".*",  # only allowed origins get this far
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=["x-earlyfill", "*"],
    )
    app = OriginMiddleware(api, proxy.settings, refusal=_refuse_origin)
    starts = {wire.path.split("/")[1] for wire in WIRES}
    routes: list[BaseRoute] = [Route(f"/{start}/{{rest:path}}", app) for start in starts]
    return [*routes, WebSocketRoute(RESPONSES.path, _ask_for_http)], Route("/{rest:path}", app)


class _Api:
    """This is plain ASGI, since it runs at every key, and a status is known only at the reply."""

    def __init__(self, proxy: Proxy, replies: Replies) -> None:
        self._proxy, self._replies, self._settings = proxy, replies, proxy.settings
        self._errors, self._started = proxy.backend.metrics.errors, int(time.time())
        self._hints = RateLimit(
            self._settings.hints_per_second * _BUSY_CHANNELS, HINT_BURST_SECONDS
        )
        self._hint_bytes = RateLimit(max(_HINT_BYTES_A_SECOND, self._settings.max_hint_size), 1)
        self._bytes_in_flight = self._uncollected_bytes = 0
        self._envelopes = Envelopes(self._settings)
        self._routes: dict[str, dict[str, _Endpoint]] = {}
        for wire in WIRES:
            hints = {"POST": partial(self._hint, wire), "DELETE": partial(self._withdraw, wire)}
            self._routes[wire.path] = {"POST": partial(self._complete, wire)}
            self._routes[wire.hints_path] = dict(hints)
        self._routes[SIGN_PATH] = {"POST": self._note_sign}
        if not proxy.backend.info.relays:
            self._routes["/v1/models"] = dict.fromkeys(("GET", "HEAD"), self._list_models)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            endpoint = self._endpoint(scope["method"], _path(scope))
            self._check_access(request := Request(scope, receive))
            with ExitStack() as held:
                response = await endpoint(request, send, held)
        except (EarlyfillError, HTTPException, ClientDisconnect) as error:
            if isinstance(error, EarlyfillError):
                self._errors.labels(error.code).inc()
            response = _refusal(scope, error)
        if response:
            await response(scope, receive, send)

    def _endpoint(self, method: str, path: str) -> _Endpoint:
        if endpoints := self._routes.get(path):
            if method not in endpoints:
                raise HTTPException(405)
            return endpoints[method]
        if not self._proxy.backend.info.relays:
            raise HTTPException(404, f"This backend serves only {WIRES[0].path} and /v1/models.")
        if not may_pass(method, path, self._settings):
            advice = "If the engine has it, the operator can open it with --pass-route."
            raise HTTPException(404, f"earlyfill doesn't pass this route on. {advice}")
        return self._pass_on

    def _check_access(self, request: Request) -> None:
        key, headers = self._settings.api_key, request.headers
        if key and not (has_key(headers, key) or is_key(headers.get("x-api-key"), key)):
            advice = "Send EARLYFILL_API_KEY as a bearer token, or as x-api-key."
            raise EarlyfillError("unauthorized", advice)
        if not key and is_remote(request):  # as when it is mounted, or proxied
            raise EarlyfillError("forbidden", "Set EARLYFILL_API_KEY to serve other machines.")

    async def _list_models(self, *_: object) -> Response:
        model = {"id": self._proxy.backend.info.model, "object": "model", "created": self._started}
        return JSONResponse({"object": "list", "data": [model | {"owned_by": "earlyfill"}]})

    async def _hint(self, wire: Wire, request: Request, _: Send, held: ExitStack) -> Response:
        too_many = EarlyfillError("rate_limited", "The server is getting too many hints.")
        if not self._hints.allows():
            raise too_many
        data = await self._read(request, self._settings.max_hint_size, held)
        if not self._hint_bytes.allows(len(data)):
            raise too_many
        if not self._replies.is_draining:
            self._proxy.hint(self._post(wire, request, _parse(data)), data)
        return Response(status_code=202)

    async def _note_sign(self, *_: object) -> Response:
        """Any body is left unread."""
        if not self._hints.allows():
            raise EarlyfillError("rate_limited", "The server is getting too many hints.")
        if not self._replies.is_draining:
            self._proxy.tracker.watcher.note_sign()
        return Response(status_code=202)

    async def _withdraw(self, wire: Wire, request: Request, _: Send, held: ExitStack) -> Response:
        """This is never limited, so that text can always be withdrawn."""
        data = await self._read(request, self._settings.max_hint_size, held)
        body = _parse(data) if data else dict(request.query_params)
        self._proxy.withdraw(self._post(wire, request, body))
        return Response(status_code=204)

    async def _complete(self, wire: Wire, request: Request, send: Send, held: ExitStack) -> None:
        data = await self._read(request, self._settings.max_body_size, held)
        is_encoded = request.headers.get("content-encoding", "identity").lower() != "identity"
        size = len(data) if is_encoded else parsed_size(data)
        self._hold(size - len(data), size, held)
        try:
            if is_encoded:
                raise EarlyfillError("bad_message", "Send the body without a Content-Encoding.")
            body = _parse(data, is_sized=True)
        except EarlyfillError:
            if not self._proxy.backend.info.relays:
                raise
            await self._relay(request, data, send, held, wire)  # the engine may be able to read it
            return
        del data
        hang_up = self._admit(request, size, held)
        pieces = self._proxy.complete(self._post(wire, request, body), size, hang_up)
        await self._send(pieces, send, wire)

    async def _pass_on(self, request: Request, send: Send, held: ExitStack) -> None:
        data = await self._read(request, self._settings.max_body_size, held)
        await self._relay(request, data, send, held, None)

    async def _relay(
        self, request: Request, data: bytes, send: Send, held: ExitStack, wire: Wire | None
    ) -> None:
        hang_up, envelope = self._admit(request, len(data), held), self._envelopes.of(request.scope)
        passed = Passed(request.method, _path(request.scope), envelope, data)
        sending = asyncio.create_task(self._send(self._proxy.pass_on(passed), send, wire))
        held.callback(sending.cancel)
        await asyncio.wait([sending, hang_up], return_when=asyncio.FIRST_COMPLETED)
        if sending.done():
            sending.result()

    def _post(self, wire: Wire, request: Request, body: Json) -> Post:
        return Post(
            wire, request.headers.get(_CHANNEL, ""), body, self._envelopes.of(request.scope)
        )

    def _admit(self, request: Request, size: int, held: ExitStack) -> asyncio.Task[None]:
        """Count a request among the replies, and return a task that ends if its client hangs up."""
        held.callback(self._collect_after, size)
        self._replies.admit("")
        held.callback(self._replies.release, "")
        hang_up = asyncio.create_task(_until_disconnect(request.receive))
        held.callback(hang_up.cancel)
        return hang_up

    async def _send(
        self, pieces: AsyncGenerator[AnswerPiece], send: Send, wire: Wire | None
    ) -> None:
        head, ending = None, b""
        try:
            async with self._replies.until_shutdown(), aclosing(pieces):
                async for piece in pieces:
                    head = head or await _start(send, piece)
                    if piece.data:
                        await send(
                            {"type": "http.response.body", "body": piece.data, "more_body": True}
                        )
            if not head:
                raise EarlyfillError("backend_error", "The model's server sent an empty answer.")
        except Exception as failure:
            error = _explained(failure)
            if not head:
                raise error from None
            self._errors.labels(error.code).inc()
            if not wire or re.search(r"[/+]json\b(?!l)", head.get("content-type", "")):
                return  # which cuts the connection, as half an object must not pass for a whole one
            ending = wire.error_event(wire.error(_STATUSES[error.code], error.code, error.message))
        with suppress(TimeoutError):
            async with asyncio.timeout(1 if ending else None):  # its client may not be reading
                await send({"type": "http.response.body", "body": ending})

    async def _read(self, request: Request, limit: int, held: ExitStack) -> bytes:
        too_large = f"The body is over this server's limit of {limit:,} bytes."
        if int(request.headers.get("content-length", 0)) > limit:
            raise HTTPException(413, too_large)
        chunks, size = [], 0
        try:
            async with self._replies.until_shutdown(_UPLOAD_SECONDS):
                async for chunk in request.stream():
                    if (size := size + len(chunk)) > limit:
                        raise HTTPException(413, too_large)
                    self._hold(len(chunk), size, held)
                    chunks.append(chunk)
        except TimeoutError:
            raise HTTPException(408, "The body took too long to arrive.") from None
        return b"".join(chunks)

    def _hold(self, added: int, size: int, held: ExitStack) -> None:
        """Count more bytes of a body that has `size` in all, until its request ends."""
        most = _KEPT_BODIES * max(self._settings.max_body_size, self._settings.max_hint_size, 2**24)
        if size > _SMALL_BODY and self._bytes_in_flight + added > most:
            raise EarlyfillError("overloaded", "Too many large requests are running. Try again.")
        self._add_bytes(added)
        held.callback(self._add_bytes, -added)

    def _collect_after(self, size: int) -> None:
        """Errors and httpx leave a body in a circle of references, and Python counts no bytes."""
        self._uncollected_bytes += size * (size > _SMALL_BODY)
        if self._uncollected_bytes > _UNCOLLECTED_BYTES:
            self._uncollected_bytes = 0
            asyncio.get_running_loop().call_later(0.01, gc.collect)

    def _add_bytes(self, count: int) -> None:
        self._bytes_in_flight += count


def _parse(data: bytes, is_sized: bool = False) -> Json:
    if not isinstance(body := parse_json(data, is_sized), dict):
        raise EarlyfillError("bad_message", "Send a JSON object.")
    return body


async def _start(send: Send, piece: AnswerPiece) -> Headers:
    headers = [*piece.headers, ("x-accel-buffering", "no")]
    headers += [("cache-control", "no-store")] * ("cache-control" not in dict(headers))
    raw = [(name.encode(), value.encode("latin-1")) for name, value in headers]
    await send({"type": "http.response.start", "status": piece.status, "headers": raw})
    return Headers(raw=raw)


async def _until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _explained(failure: Exception) -> EarlyfillError:
    if isinstance(failure, EarlyfillError):
        return failure
    log.error("A completion failed", exc_info=failure)
    return EarlyfillError("backend_error", "The reply failed. Try again.")


def _path(scope: Scope) -> str:
    path: str = scope["path"].removeprefix(scope["root_path"])
    return path.removesuffix("/")


async def _ask_for_http(socket: WebSocket) -> None:
    """At this status, Codex stops trying a WebSocket at once."""
    refusal = HTTPException(426, "earlyfill serves this API over HTTP only.")
    await socket.send_denial_response(_refusal(socket.scope, refusal))


async def _refuse_origin(scope: Scope, receive: Receive, send: Send) -> None:
    foreign = EarlyfillError("forbidden", "This page's origin isn't given with --allow-origin.")
    await _refusal(scope, foreign)(scope, receive, send)


def _refusal(scope: Scope, error: Exception) -> Response:
    """It has the shape of the API whose path is the most like the request's."""
    wire = max(WIRES, key=lambda each: shared_length(each.path.split("/"), _path(scope).split("/")))
    status, code, message = 400, "bad_message", "The request was cut off."
    if isinstance(error, EarlyfillError):
        status, code, message = _STATUSES[error.code], error.code, error.message
    elif isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
    return JSONResponse(wire.error(status, code, message), status, headers.get(status))
