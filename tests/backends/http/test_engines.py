"""What is peculiar to Ollama and llama-server."""

import asyncio
import json
import random

import httpx
import pytest
from starlette.responses import StreamingResponse

from benchmarks.llama_server import start_llama_server
from earlyfill.text import filler
from tests.support.application import application
from tests.support.servers import ask, eventually, serve, settled
from tests.support.visitor import visitor

QUESTION = "What is the capital of France?"


def in_front_of(engine, backend, model="smol", **settings):
    return serve(model, backend=backend, backend_url=[engine.url], temperature=0, **settings)


@pytest.mark.parametrize("backend", ["ollama", "openai"])
async def test_a_reply_that_ollama_breaks_off_for_repeating_itself_is_kept(ollama, backend):
    options = {"repeat_penalty": 1} if backend == "ollama" else {"frequency_penalty": -2}
    async with (
        in_front_of(ollama, backend, backend_options=options, max_tokens=80) as server,
        server.connect() as chat,
    ):
        done = await ask(chat, "Repeat this exactly: " + "0" * 100)
        assert not server.services.backend.replicas[0].down
    assert (done.reason, done.text.endswith("0" * 25)) == ("length", True), done.text
    assert done.stats.prompt_tokens is None  # so it was Ollama that ended it


class SlowLoading:
    """Ollama's routes, with a model that loads when the test says, unless its client hangs up."""

    def __init__(self, service):
        self.chats, self.loads, self.is_loaded = [], 0, False
        self.may_load = asyncio.Event()
        service.routes |= {
            "/api/tags": {"models": [{"name": "small:latest"}]},
            "/api/ps": lambda _: {"models": [{"name": "small:latest"}] * self.is_loaded},
            "/api/chat": lambda body: StreamingResponse(self._chat(body)),
        }

    async def _chat(self, body):
        self.chats.append(body)
        if not self.is_loaded:
            self.loads += 1
            await self.may_load.wait()
            self.is_loaded = True
        yield json.dumps({"message": {"content": "Four."}, "done": True}) + "\n"


@pytest.mark.parametrize("was_loaded", [False, True])
async def test_neither_an_edit_nor_the_timeout_aborts_the_loading_of_a_model(
    service, was_loaded, monkeypatch
):
    monkeypatch.setattr("earlyfill.backends.http.replica._FRESH_SECONDS", 0)
    ollama = SlowLoading(service)
    ollama.is_loaded = was_loaded
    async with service.serve("ollama", backend_timeout=0.5) as server, server.connect() as chat:
        ollama.is_loaded = False
        for text in ("why?", "why not?"):
            await chat.input(text)
            await eventually(lambda: ollama.loads)
        reply = await chat.submit("what?")
        await asyncio.sleep(1)
        ollama.may_load.set()
        assert (await reply.done()).text == "Four."
    assert ollama.loads == 1
    assert not any("shift" in each for each in ollama.chats)


async def test_text_that_is_typed_during_a_slow_start_is_warmed_after_it(service):
    ollama = SlowLoading(service)
    async with service.serve("ollama") as server, server.connect(mode="prefill") as chat:
        await chat.input("why?")
        await eventually(lambda: ollama.loads)
        ollama.may_load.set()
        await eventually(lambda: "why?" in json.dumps(ollama.chats))


async def test_starting_leaves_a_pinned_model_as_it_is(ollama):
    pinned = {"model": "smol", "messages": [], "keep_alive": -1, "options": {"num_ctx": 1024}}
    async with httpx.AsyncClient(base_url=ollama.url, trust_env=False, timeout=None) as http:
        await http.post("/api/chat", json=pinned)
        before = (await http.get("/api/ps")).json()
        async with in_front_of(ollama, "ollama", api=True) as server:
            await eventually(lambda: server.services.backend.replicas[0].info)
            await settled()
        assert (await http.get("/api/ps")).json() == before
    await asyncio.to_thread(ollama.unload, "smol")


async def test_llama_server_as_a_router(gguf):
    with start_llama_server(
        None, "--models-dir", str(gguf.parent), "-c", "2048", "-t", "1"
    ) as llama:
        async with (
            in_front_of(llama, "llama-server", max_tokens=8) as server,
            server.connect(mode="prefill") as chat,
        ):
            await ask(chat, "Hello")
            await chat.input(QUESTION[:-2])
            await eventually(lambda: chat.status.prefilled_chars)
            done = await ask(chat, QUESTION)
            assert server.services.backend.info.context_tokens == 2048
    assert "Paris" in done.text
    assert done.stats.speculative_tokens > done.stats.wasted_tokens


async def test_two_typists_keep_their_prefill_on_a_llama_server_that_clears_idle_slots(gguf):
    texts = ["Count the apples and the pears. " * 5, "Name some rivers and some lakes. " * 5]
    with start_llama_server(gguf, "-t", "1") as llama:
        async with (
            in_front_of(llama, "llama-server", max_tokens=1) as server,
            server.connect(mode="prefill") as first,
            server.connect(mode="prefill") as second,
        ):
            for chat, text in zip((first, second), texts, strict=True):
                await chat.input(text)
                await eventually(
                    lambda chat=chat, text=text: chat.status.prefilled_chars == len(text)
                )
            stats = (await ask(first, texts[0])).stats
    assert stats.prompt_tokens - stats.reused_tokens < 15


@pytest.mark.parametrize("backend", ["ollama", "llama-server"])
async def test_a_focus_warms_what_the_real_request_then_reuses(ollama, llama, backend):
    system, engine = filler(250, random.Random(backend)), ollama if backend == "ollama" else llama
    messages = [{"role": "system", "content": system}, {"role": "user", "content": QUESTION}]
    body = {"model": "smol", "messages": messages, "max_tokens": 2}
    serving = serve(None, api=True, backend=backend, backend_url=[engine.url])
    async with application(serving) as app, visitor(app) as page:
        (replica,) = app.server.services.backend.replicas
        await eventually(lambda: replica.info and not replica.backing_off)
        await app.complete(body)
        await settled()
        if backend == "ollama":
            await asyncio.to_thread(ollama.unload, "smol")
        else:
            for slot in range(2):
                other = {"prompt": "Something else", "n_predict": 1, "id_slot": slot}
                assert (await app.http.post("/v1/completions", json=other)).is_success
        boxes = app.server.services.speculator._boxes
        while not any(box.has_prefilled and box.session._home._working.done() for box in boxes):
            await page.report("focus")
            await asyncio.sleep(0.1)
        answer = await app.complete(body)
    assert answer.headers["x-earlyfill"] == "prefill"
    if backend == "llama-server":  # Ollama doesn't report its reuse
        assert answer.json()["timings"]["prompt_n"] < 40
