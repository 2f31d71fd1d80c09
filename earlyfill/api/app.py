"""This module puts the service's parts together as an ASGI app."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, PlainTextResponse, Response
from starlette.routing import Route, WebSocketRoute
from starlette.websockets import WebSocket

from ..access import OriginMiddleware, has_key, has_password
from ..backends.interface import Backend, Function
from ..backends.registry import start_backend
from ..chat.hooks import Hook, Hooks
from ..chat.registry import ConversationRegistry
from ..chat.services import Services
from ..chat.socket.admission import Admission, Authenticate, SystemPrompt
from ..chat.socket.connection import Connection
from ..chat.stores import open_store
from ..errors import SetupError
from ..limits import ConnectionLimit
from ..metrics import Metrics
from ..predictors.interface import Predictor
from ..proxy.proxy import Proxy
from ..proxy.routes import api_routes
from ..proxy.typing_socket import serve_typing
from ..settings import Settings, is_loopback
from ..speculation.speculator import Speculator
from .pages import HEADERS, demo_route, greeting_route, page_routes
from .status import status_of
from .status_page import status_page

log = logging.getLogger(__name__)

_SAVING_SECONDS = 3


def create_app(
    settings: Settings | None = None,
    *,
    backend: Function | Backend | None = None,
    authenticate: Authenticate | None = None,
    system_prompt: SystemPrompt | None = None,
    context: Hook | None = None,
    check_submit: Hook | None = None,
    on_turn: Hook | None = None,
    predictor: Predictor | None = None,
    demo: bool = False,
) -> Starlette:
    """Load the model, and return the service as an ASGI app that can be run or mounted.

    Every hook is an async function. Only `backend`, `context` and `predictor` see unsent text.

    Args:
        settings: The service's settings. By default they come from EARLYFILL_ variables.
        backend: An async generator function that answers a `Request`, in place of a model.
        authenticate: Takes the WebSocket and the client's token, and returns a `User`, or None
            to refuse the connection. It replaces the check of JWTs.
        system_prompt: Takes the `User` or None, and returns the connection's system prompt, or
            None for the default one.
        context: Takes an event with the message and its history, and returns text to put before
            the message. It is also called during typing, so it must have no side effects.
        check_submit: Takes the same event at a submit, and returns None, or a reason to refuse.
        on_turn: Takes an event with each finished turn.
        predictor: Takes a `Request` and a `Typing`, and returns the message's likely `Ending`s.
            It replaces the default predictor.
        demo: Whether to serve the demo at `/` instead of the plain chat page.

    Raises:
        SetupError: The model or the store can't be opened, or the arguments don't go together.
    """
    settings = settings or Settings()
    function = None if isinstance(backend, Backend) else backend
    if function:
        settings = settings.for_function_backend()
    if demo:
        settings = settings.model_copy(update={"allow_trials": True})
    if settings.api and authenticate and not settings.api_key:
        raise SetupError("The API routes don't call authenticate. Set EARLYFILL_API_KEY.")
    if settings.send_drafts and check_submit:
        raise SetupError("--send-drafts would show replies that check_submit may refuse. Drop one.")
    if demo and function:
        log.warning("The demo sends each message twice, so the function's side effects run twice.")
    if not (settings.needs_token or settings.api_key or authenticate or is_loopback(settings.host)):
        log.warning(
            "Anyone who can reach %s can chat. Set EARLYFILL_AUTH_SECRET to require tokens.",
            settings.host,
        )
    pages, store = page_routes(settings, demo), open_store(settings)
    hooks = Hooks(settings, context, check_submit, on_turn)
    started = (
        backend if isinstance(backend, Backend) else start_backend(settings, Metrics(), backend)
    )
    metrics = started.metrics
    speculator = Speculator(settings, backend=started, predictor=predictor)
    services, proxy = Services(speculator, store, hooks), Proxy(speculator)
    registry = ConversationRegistry(services)
    admission = Admission(registry, authenticate, system_prompt)
    # These are counted apart from the chat's, since they need no token.
    typists = ConnectionLimit(settings.max_connections, "overloaded", "The server is full.")
    typing = WebSocketRoute("/typing", partial(serve_typing, proxy, typists))
    api, any_other = api_routes(proxy, services.replies)
    if demo:
        pages.insert(0, demo_route(settings, started, bool(hooks.context)))
    if settings.api and settings.backend == "ollama" and not function:
        pages[0] = greeting_route(pages[0], started)

    async def health(_: Request) -> Response:
        if not await services.is_ready():
            return PlainTextResponse("unavailable", 503)
        return PlainTextResponse("ok")

    def refusal(request: Request, scheme: str) -> Response | None:
        key, headers = settings.metrics_key, request.headers
        if not key or has_key(headers, key) or has_password(headers, key):
            return None
        advice = "Send EARLYFILL_METRICS_KEY as a bearer token, or as the password of any user."
        return PlainTextResponse(advice, 401, {"WWW-Authenticate": scheme})

    async def report(request: Request) -> Response:
        return refusal(request, "Bearer") or Response(
            generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST
        )

    async def status(request: Request) -> Response:
        """A browser asks its user for a password only under this scheme."""
        if refused := refusal(request, 'Basic realm="earlyfill"'):
            return refused
        figures = status_of(speculator, await services.is_ready())
        if request.url.path.endswith(".json"):
            return JSONResponse(figures, headers=HEADERS)
        return HTMLResponse(status_page(figures), headers=HEADERS)

    async def chat(socket: WebSocket) -> None:
        await Connection(socket, admission).serve()

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        registry.start()
        async with speculator:
            if settings.api:
                proxy.start()
            yield
            await registry.close()
            with suppress(TimeoutError):
                await asyncio.wait_for(proxy.keeper.finish(), _SAVING_SECONDS)
            proxy.close()
        await hooks.close()
        await store.close()

    app = Starlette(
        routes=[
            *([*api, typing] if settings.api else []),  # first, since a hint comes at every key
            *pages,
            Route("/healthz", health),
            Route("/metrics", report),
            Route("/status", status),
            Route("/status.json", status),
            WebSocketRoute("/ws", chat),
            *([any_other] if settings.api else []),
        ],
        middleware=[Middleware(OriginMiddleware, settings=settings)],
        lifespan=lifespan,
    )
    app.state.registry, app.state.proxy = registry, proxy
    return app
