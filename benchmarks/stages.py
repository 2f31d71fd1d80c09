"""A stage is a real engine with its default settings, and the ways to reach it."""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import httpx
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from earlyfill import Settings, create_app
from earlyfill.api.listener import create_server
from earlyfill.launcher.backend import backend_for_one
from earlyfill.launcher.launch import Launch
from earlyfill.launcher.prefix_files import PrefixFile
from earlyfill.listening import address, listen

from .llama_server import start_llama_server
from .ollama import Ollama
from .ollama_shim import MODEL, RUNNER_FLAGS, OllamaShim
from .sessions import Front

OLD_OLLAMA, SHIM = "Ollama 0.24", "current Ollama"
SLOT_FILES = "llama-server --slot-save-path"
ENGINES = ("llama-server", "llama-server -np 1", SLOT_FILES, OLD_OLLAMA, SHIM)


@dataclass
class Stage:
    backend: Literal["llama-server", "ollama"]
    url: str
    computed: Callable[[], Awaitable[int]]  # the prompt tokens, by the engine's own count

    @asynccontextmanager
    async def directly(self, is_launch: bool) -> AsyncIterator[Front]:
        async with _client(self.url) as http:
            yield Front(http)

    @asynccontextmanager
    async def through(self, is_launch: bool) -> AsyncIterator[Front]:
        """This is the server of `serve --api` or of `run`, in this process and on a real socket."""
        settings = Settings(
            api=True, port=0, store="memory", backend=self.backend, backend_url=(self.url,)
        )
        app = create_app(settings, backend=backend_for_one(settings) if is_launch else None)
        async with _serving(create_server(app, settings)) as url, _client(url) as http:
            if not is_launch:
                yield Front(http, takes_hints=True)
                return
            launch = Launch(app.state.proxy, PrefixFile(["agent"], Path(self.url), settings))
            launch.warm()
            yield Front(http, note_key=launch.note_sign)
            await launch.note_exit()
            launch.save()


@asynccontextmanager
async def cold_stage(
    engine: str, kind: str, gguf: Path, ollama: Ollama, *flags: str
) -> AsyncIterator[Stage]:
    """`ollama` must have this model, and write its debug log. The flags are for llama-server."""
    runners: list[httpx.AsyncClient] = []

    @asynccontextmanager
    async def start_runner(*more: str) -> AsyncIterator[httpx.AsyncClient]:
        starting = start_llama_server(gguf, "--metrics", *flags, *more)
        llama = await asyncio.to_thread(starting.__enter__)
        try:
            async with _client(llama.url) as http:
                runners.append(http)
                yield http
        finally:
            starting.__exit__(None, None, None)

    async def count() -> int:
        if engine == OLD_OLLAMA:  # a request that is aborted counts whole
            return sum(
                map(
                    int,
                    re.findall(r"cache slot.* remaining=(\d+)", ollama.log.read_text()[logged:]),
                )
            )
        metrics = (await runners[0].get("/metrics")).text
        return int(
            float(re.findall(r"^llamacpp:prompt_tokens_total (\S+)", metrics, re.MULTILINE)[0])
        )

    if engine == OLD_OLLAMA:
        ollama.unload(MODEL)
        logged = len(ollama.log.read_text())
        yield Stage("ollama", ollama.url, count)
    elif engine == SHIM:
        shim = OllamaShim(kind, lambda: start_runner(*RUNNER_FLAGS))
        config = uvicorn.Config(_app_for(shim), log_config=None, timeout_graceful_shutdown=1)
        try:
            async with _serving(uvicorn.Server(config)) as url:
                yield Stage("ollama", url, count)
        finally:
            await shim.unload()
    else:
        with TemporaryDirectory() as folder:
            async with start_runner(
                *engine.split()[1:], *[folder] * (engine == SLOT_FILES)
            ) as http:
                yield Stage("llama-server", str(http.base_url), count)


def _app_for(shim: OllamaShim) -> Starlette:
    async def endpoint(request: Request) -> Response:
        body = await request.json() if request.method == "POST" else {}
        answering = asyncio.create_task(shim.answer(request.url.path, body))
        hang_up: asyncio.Future[Any] = asyncio.ensure_future(
            request.receive() if body else answering
        )
        await asyncio.wait([answering, hang_up], return_when=asyncio.FIRST_COMPLETED)
        hang_up.cancel()
        if answering.cancel() or (answer := answering.result()) is None:
            return Response(status_code=404)
        if isinstance(answer, dict | list):
            return JSONResponse(answer)
        return StreamingResponse(answer, media_type="text/event-stream")

    return Starlette(routes=[Route("/{path:path}", endpoint, methods=["GET", "POST"])])


@asynccontextmanager
async def _serving(server: uvicorn.Server) -> AsyncIterator[str]:
    with listen(Settings(port=0)) as listener:
        serving = asyncio.create_task(server.serve([listener]))
        while not (server.started or serving.done()):  # noqa: ASYNC110
            await asyncio.sleep(0.005)
        try:
            yield address(listener)
        finally:
            server.should_exit = True
            await serving


def _client(url: str) -> httpx.AsyncClient:
    headers = {"Connection": "close"}  # llama-server closes one after a stream
    return httpx.AsyncClient(base_url=url, headers=headers, trust_env=False, timeout=None)
