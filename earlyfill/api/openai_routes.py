"""`/v1`: OpenAI's routes and the hints, with their key, their limits and their errors."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from ipaddress import ip_address

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Mount, Route
from starlette.types import Receive, Scope, Send

from ..conversation.services import Services
from ..errors import EarlyfillError
from ..openai_format import Json, as_event
from ..proxy.channels import HINT_BURST_SECONDS
from ..proxy.proxy import Proxy
from ..proxy.reading import parse_body
from ..rate_limit import RateLimit
from .admission import has_key
from .origin import OriginMiddleware

log = logging.getLogger(__name__)

_CHANNEL = "x-earlyfill-channel"
_BUSY_CHANNELS = 20  # all channels together may send as many hints as this many at their limit
# For each of our codes: the status, and OpenAI's type and code.
_ERRORS = {
    "bad_message": (400, "invalid_request_error", None),
    "too_long": (400, "invalid_request_error", "context_length_exceeded"),
    "unauthorized": (401, "invalid_request_error", "invalid_api_key"),
    "forbidden": (403, "invalid_request_error", None),
    "rate_limited": (429, "rate_limit_error", "rate_limit_exceeded"),
    "backend_error": (502, "server_error", None),
    "overloaded": (503, "server_error", None),
}


def openai_routes(proxy: Proxy, services: Services) -> Mount:
    settings, started = services.settings, int(time.time())
    all_hints = RateLimit(settings.hints_per_second * _BUSY_CHANNELS, HINT_BURST_SECONDS)

    async def models(_: Request) -> Response:
        if listed := await services.backend.models():
            return Response(listed.data, listed.status, dict(listed.headers))
        model = {"id": services.backend.info.model, "object": "model", "created": started}
        return JSONResponse({"object": "list", "data": [model | {"owned_by": "earlyfill"}]})

    async def complete(request: Request) -> Response:
        body = parse_body(await _read(request, settings.max_body_size))
        return _Completion(proxy, services, request.headers.get(_CHANNEL, ""), body)

    async def hints(request: Request) -> Response:
        name = request.headers.get(_CHANNEL, "")
        if request.method == "DELETE":  # never limited, so that text can always be withdrawn
            data = await _read(request, settings.max_hint_size)
            proxy.withdraw(name, parse_body(data) if data else dict(request.query_params))
            return Response(status_code=204)
        if not all_hints.allows():
            raise EarlyfillError("rate_limited", "The server is getting too many hints.")
        proxy.hint(name, parse_body(await _read(request, settings.max_hint_size)))
        return Response(status_code=202)

    def route(path: str, endpoint: Callable[[Request], Awaitable[Response]], *verbs: str) -> Route:
        async def admitted(request: Request) -> Response:
            if settings.api_key and not has_key(request.headers, settings.api_key):
                raise EarlyfillError("unauthorized", "Send EARLYFILL_API_KEY as a bearer token.")
            if not settings.api_key and _is_remote(request):  # as when it is mounted, or proxied
                raise EarlyfillError("forbidden", "Set EARLYFILL_API_KEY to serve other machines.")
            return await endpoint(request)

        return Route(path, admitted, methods=verbs)

    async def explain(_: Request, error: Exception) -> Response:
        if isinstance(error, EarlyfillError):
            services.metrics.errors.labels(error.code).inc()
        return _refusal(error)

    foreign = EarlyfillError("forbidden", "This page's origin isn't given with --allow-origin.")
    app = Starlette(
        routes=[
            route("/models", models, "GET"),
            route("/chat/completions", complete, "POST"),
            route("/chat/hints", hints, "POST", "DELETE"),
        ],
        middleware=[
            Middleware(OriginMiddleware, settings=settings, refusal=_refusal(foreign)),
            Middleware(
                CORSMiddleware,
                allow_origin_regex=".*",  # only allowed origins get this far
                allow_methods=["*"],
                allow_headers=["*"],
                expose_headers=["x-earlyfill"],
            ),
        ],
        exception_handlers=dict.fromkeys(
            (EarlyfillError, HTTPException, ClientDisconnect), explain
        ),
    )
    return Mount("/v1", app)


class _Completion(Response):
    """Its status isn't known until the backend's first event, and a hang-up must stop the work."""

    def __init__(self, proxy: Proxy, services: Services, name: str, body: Json) -> None:
        self._proxy, self._services, self._name, self._body = proxy, services, name, body
        self._has_started = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._services.admit_reply("")
        hang_up = asyncio.create_task(_until_disconnect(receive))
        ending = b""
        try:
            await self._write(send, hang_up)
        except EarlyfillError as error:
            if not self._has_started:
                raise
            self._services.metrics.errors.labels(error.code).inc()
            ending = b"\n\n" + as_event(_describe(error)[1])  # the last event may have been cut
        finally:
            hang_up.cancel()
            self._services.release_reply("")
        await send({"type": "http.response.body", "body": ending})

    async def _write(self, send: Send, hang_up: asyncio.Future[None]) -> None:
        try:
            async with aclosing(self._proxy.complete(self._name, self._body, hang_up)) as pieces:
                async for piece in pieces:
                    if not self._has_started:
                        await self._start(send, piece.status, piece.headers)
                    await send(
                        {"type": "http.response.body", "body": piece.data, "more_body": True}
                    )
        except EarlyfillError:
            raise
        except Exception:
            log.exception("A completion failed")
            raise EarlyfillError("backend_error", "The reply failed. Try again.") from None
        if not self._has_started:
            raise EarlyfillError("backend_error", "The model's server sent an empty answer.")

    async def _start(self, send: Send, status: int, headers: tuple[tuple[str, str], ...]) -> None:
        self._has_started = True
        unbuffered = ("cache-control", "no-store"), ("x-accel-buffering", "no")
        raw = [(name.encode(), value.encode()) for name, value in (*headers, *unbuffered)]
        await send({"type": "http.response.start", "status": status, "headers": raw})


async def _until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _read(request: Request, limit: int) -> bytes:
    too_large = HTTPException(413, f"The body is over this server's limit of {limit:,} bytes.")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > limit:
            raise too_large
    return bytes(data)


def _is_remote(request: Request) -> bool:
    with suppress(ValueError):
        return bool(request.client and not ip_address(request.client.host).is_loopback)
    return False


def _describe(error: Exception) -> tuple[int, Json]:
    (status, kind, code), message = _ERRORS["bad_message"], "The request was cut off."
    if isinstance(error, EarlyfillError):
        (status, kind, code), message = _ERRORS[error.code], error.message
    elif isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
        if status == 404:
            message = "earlyfill serves only /v1/models, /v1/chat/completions and /v1/chat/hints."
    return status, {"error": {"message": message, "type": kind, "param": None, "code": code}}


def _refusal(error: Exception) -> Response:
    status, body = _describe(error)
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
    return JSONResponse(body, status, headers.get(status))
