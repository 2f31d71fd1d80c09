"""earlyfill in front of a simulated engine, on a fake clock and with no sockets."""

import asyncio
import json
import selectors
import time
from contextlib import asynccontextmanager
from pathlib import Path

import httpx
import pytest

from benchmarks.ollama_shim import OllamaShim
from benchmarks.sessions import Front
from earlyfill import Settings, Speculator
from earlyfill.launcher.backend import backend_for_one
from earlyfill.launcher.launch import Launch
from earlyfill.launcher.prefix_files import PrefixFile
from earlyfill.proxy.proxy import Post, Proxy
from earlyfill.wire import CHAT_COMPLETIONS
from earlyfill.wire.interface import Envelope
from tests.support.simulated_engine import OldOllamaSlot, SimulatedEngine, Slot

ENGINES = ("llama-server", "llama-server -np 1", "Ollama 0.24", "current Ollama")
OLLAMA_SECONDS, LOADING_SECONDS = 0.05, 1  # for each request that uses a model, and for loading it


def on_a_fake_clock(coroutine):
    """Run it on a loop whose clock jumps ahead whenever nothing is left to do."""
    now = [1000.0]

    class Selector(selectors.DefaultSelector):
        def select(self, timeout=None):
            assert timeout is not None, "it would wait for ever"
            now[0] += timeout + 1e-6
            return []

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: now[0])
        with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(Selector())) as runner:
            return runner.run(coroutine)


class _Stream(httpx.AsyncByteStream):
    def __init__(self, chunks):
        self.chunks = chunks

    async def __aiter__(self):
        async for chunk in self.chunks:
            yield chunk

    async def aclose(self):
        await self.chunks.aclose()


def transport_for(answer):
    async def handle(request):
        result = await answer(request.url.path, json.loads(request.content or "{}"))
        if result is None or isinstance(result, dict | list):
            return httpx.Response(404 if result is None else 200, json=result)
        return httpx.Response(
            200, headers={"content-type": "text/event-stream"}, stream=_Stream(result)
        )

    return httpx.MockTransport(handle)


def client_for(answer):
    return httpx.AsyncClient(transport=transport_for(answer), base_url="http://127.0.0.1")


class Stage:
    """One engine, and the ways to reach it."""

    def __init__(self, name, kind, seconds_per_token=0.002, leading_token=""):
        slots = {
            "llama-server": [Slot(kind) for _ in range(4)],
            "llama-server -np 1": [Slot(kind)],
            "Ollama 0.24": [OldOllamaSlot(kind)],
            "current Ollama": [Slot(kind, 1024, 1024)],
        }[name]
        self.engine = SimulatedEngine(
            slots, name != "Ollama 0.24", seconds_per_token, leading_token
        )
        version = "0.24.0" if name == "Ollama 0.24" else "0.40.0"
        self.ollama = (
            OllamaShim(kind, self._load, version, leading_token) if "Ollama" in name else None
        )
        self.paths, self.proxy, self.launch = [], None, None

    async def answer(self, path, body):
        self.paths.append(path)
        if not self.ollama:
            return await self.engine.answer(path, body)
        await asyncio.sleep(OLLAMA_SECONDS * bool(body))
        return await self.ollama.answer(path, body)

    @asynccontextmanager
    async def directly(self, is_launch=False):
        yield Front(client_for(self.answer))

    @asynccontextmanager
    async def through(self, is_launch=False, command=("agent",), **settings):
        backend = "ollama" if self.ollama else "llama-server"
        settings = Settings(api=True, backend=backend, backend_url=["http://127.0.0.1"], **settings)
        with pytest.MonkeyPatch.context() as patch:
            transport = transport_for(self.answer)
            patch.setattr("earlyfill.backends.http.client.transport_to", lambda *_, **__: transport)
            speculator = Speculator(
                settings, backend=backend_for_one(settings) if is_launch else None
            )
        async with speculator:
            self.proxy, http = Proxy(speculator), client_for(self._ask_proxy)
            if is_launch:
                self.launch = Launch(self.proxy, PrefixFile(command, Path("/project"), settings))
                self.launch.warm()
                yield Front(http, note_key=self.launch.note_sign)
                await self.launch.note_exit()
                self.launch.save()
            else:
                yield Front(http, takes_hints=True)
            self.proxy.close()

    async def _ask_proxy(self, path, body):
        post, data = Post(CHAT_COMPLETIONS, "", body, Envelope()), json.dumps(body).encode()
        if path == CHAT_COMPLETIONS.hints_path:
            self.proxy.hint(post, data)
            return {}
        pieces = self.proxy.complete(post, len(data), asyncio.get_running_loop().create_future())
        return (each.data async for each in pieces)

    @asynccontextmanager
    async def _load(self):
        await asyncio.sleep(LOADING_SECONDS)
        yield client_for(self.engine.answer)
        self.engine.sleep()
