"""The service's routes, as an ASGI app."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route, WebSocketRoute
from starlette.websockets import WebSocket

from ..backends.registry import start_backend
from ..session.conversation import Services
from ..session.directory import Directory
from ..settings import Settings
from ..store.memory import MemoryStore
from .connection import Connection
from .guard import Guard
from .pages import page_routes


class _CpuTime(Collector):
    """The library's own process collector works only on Linux, and counts in 10 ms ticks."""

    def collect(self) -> list[Metric]:
        seconds = time.process_time()
        return [CounterMetricFamily("process_cpu_seconds", "CPU time of all threads.", seconds)]


def create_app(settings: Settings, *, demo: bool = False) -> Starlette:
    """Load the model and return the app. Raises SetupError if the settings can't be served."""
    pages = page_routes(demo)
    backend = start_backend(settings)
    directory = Directory(Services(settings, settings.system_prompt(), backend, MemoryStore()))
    registry = CollectorRegistry()
    registry.register(_CpuTime())

    async def health(_: Request) -> Response:
        return PlainTextResponse("ok")

    async def metrics(_: Request) -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    async def chat(socket: WebSocket) -> None:
        await Connection(socket, directory).serve()

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        yield
        await directory.close()
        backend.close()

    return Starlette(
        routes=[
            *pages,
            Route("/healthz", health),
            Route("/metrics", metrics),
            WebSocketRoute("/ws", chat),
        ],
        middleware=[Middleware(Guard, settings=settings)],
        lifespan=lifespan,
    )
