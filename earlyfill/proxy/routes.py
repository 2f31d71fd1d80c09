"""These are each API's routes and its hints, with their key, their limits and their errors."""

import asyncio
import gc
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, aclosing, suppress
from functools import partial
from typing import TypeAlias

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Mount
from starlette.types import Receive, Scope, Send

from ..access import OriginMiddleware, has_key, is_remote
from ..errors import EarlyfillError
from ..limits import RateLimit, Replies
from ..text import parse_json, parsed_size
from ..wire import WIRES
from ..wire.interface import AnswerPiece, Json, Wire
from .channels import HINT_BURST_SECONDS
from .proxy import Proxy

log = logging.getLogger(__name__)

_Endpoint: TypeAlias = Callable[[Request, Send, ExitStack], Awaitable[Response | None]]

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


def api_routes(proxy: Proxy, replies: Replies) -> list[Mount]:
    """Return a mount for each first segment of the APIs' paths."""
    foreign = EarlyfillError("forbidden", "This page's origin isn't given with --allow-origin.")
    api = CORSMiddleware(
        _Api(proxy, replies),
        allow_origin_regex=".*",  # only allowed origins get this far
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=["x-earlyfill"],
    )
    app = OriginMiddleware(api, proxy.settings, refusal=_refusal(WIRES[0], foreign))
    return [Mount(f"/{start}", app) for start in {wire.path.split("/")[1] for wire in WIRES}]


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
        self._routes: dict[str, tuple[Wire, dict[str, _Endpoint]]] = {
            "/v1/models": (WIRES[0], dict.fromkeys(("GET", "HEAD"), self._list_models))
        }
        for wire in WIRES:
            hints = {"POST": partial(self._hint, wire), "DELETE": partial(self._withdraw, wire)}
            self._routes[wire.path] = wire, {"POST": partial(self._complete, wire)}
            self._routes[wire.hints_path] = wire, dict(hints)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await send({"type": "websocket.close"})
            return
        root = scope["root_path"]
        path = root[root.rindex("/") :] + scope["path"].removeprefix(root).removesuffix("/")
        wire, endpoints = self._routes.get(path, (WIRES[0], {}))
        try:
            if not endpoints:
                raise HTTPException(404, f"earlyfill serves only {', '.join(self._routes)}.")
            if not (endpoint := endpoints.get(scope["method"])):
                raise HTTPException(405)
            self._check_access(request := Request(scope, receive))
            with ExitStack() as held:
                response = await endpoint(request, send, held)
        except (EarlyfillError, HTTPException, ClientDisconnect) as error:
            if isinstance(error, EarlyfillError):
                self._errors.labels(error.code).inc()
            response = _refusal(wire, error)
        if response:
            await response(scope, receive, send)

    def _check_access(self, request: Request) -> None:
        key = self._settings.api_key
        if key and not has_key(request.headers, key):
            raise EarlyfillError("unauthorized", "Send EARLYFILL_API_KEY as a bearer token.")
        if not key and is_remote(request):  # as when it is mounted, or proxied
            raise EarlyfillError("forbidden", "Set EARLYFILL_API_KEY to serve other machines.")

    async def _list_models(self, *_: object) -> Response:
        if listed := await self._proxy.backend.models():
            return Response(listed.data, listed.status, dict(listed.headers))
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
            self._proxy.hint(wire, request.headers.get(_CHANNEL, ""), _parse(data), data)
        return Response(status_code=202)

    async def _withdraw(self, wire: Wire, request: Request, _: Send, held: ExitStack) -> Response:
        """This is never limited, so that text can always be withdrawn."""
        data = await self._read(request, self._settings.max_hint_size, held)
        body = _parse(data) if data else dict(request.query_params)
        self._proxy.withdraw(wire, request.headers.get(_CHANNEL, ""), body)
        return Response(status_code=204)

    async def _complete(self, wire: Wire, request: Request, send: Send, held: ExitStack) -> None:
        data = await self._read(request, self._settings.max_body_size, held)
        self._hold((size := parsed_size(data)) - len(data), size, held)
        body = _parse(data, is_sized=True)
        del data
        held.callback(self._collect_after, size)
        self._replies.admit("")
        held.callback(self._replies.release, "")
        hang_up = asyncio.create_task(_until_disconnect(request.receive))
        held.callback(hang_up.cancel)
        pieces = self._proxy.complete(wire, request.headers.get(_CHANNEL, ""), body, size, hang_up)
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
            if "json" in head.get("content-type", ""):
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
    unbuffered = ("cache-control", "no-store"), ("x-accel-buffering", "no")
    raw = [(k.encode(), v.encode("latin-1")) for k, v in (*piece.headers, *unbuffered)]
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


def _refusal(wire: Wire, error: Exception) -> Response:
    status, code, message = 400, "bad_message", "The request was cut off."
    if isinstance(error, EarlyfillError):
        status, code, message = _STATUSES[error.code], error.code, error.message
    elif isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
    return JSONResponse(wire.error(status, code, message), status, headers.get(status))
