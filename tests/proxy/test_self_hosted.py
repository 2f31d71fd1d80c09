"""A server that doesn't bill is warmed by default, and never made to swap its model for that."""

import asyncio
import random
from contextlib import asynccontextmanager

import pytest

from earlyfill.backends.http import replica
from earlyfill.text import filler
from tests.support.application import application, asking, said
from tests.support.other_servers import LlamaSwap, LmStudio, Swapping
from tests.support.servers import eventually, serve, settled, site

SYSTEM = {"role": "system", "content": filler(400, random.Random(0))}


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(replica, "SETTLE_SECONDS", 0.01)


@asynccontextmanager
async def in_front_of(server):
    async with (
        site(*server.routes()) as url,
        application(serve(None, api=True, backend="self-hosted", backend_url=[f"{url}/v1"])) as app,
    ):
        yield app


def chat(text, model):
    return {"model": model, "messages": [SYSTEM, *asking(text)["messages"]]}


async def is_warmed(app, server, model):
    before = len(server.requests)
    await app.hint(chat("", model))
    await settled()
    await app.withdraw()
    return len(server.requests) > before


@pytest.mark.parametrize("kind", [LmStudio, LlamaSwap])
@pytest.mark.parametrize(("loaded", "expected"), [("small", True), (None, True), ("large", False)])
async def test_a_model_is_warmed_unless_another_is_loaded(kind, loaded, expected):
    async with in_front_of(server := kind("small", "large", loaded=loaded)) as app:
        assert (await is_warmed(app, server, "small"), server.swaps) == (expected, 0)


async def test_a_peer_of_llama_swap_may_bill_and_gets_nothing_early():
    async with in_front_of(server := LlamaSwap("small")) as app:
        assert not await is_warmed(app, server, "far")


async def test_a_server_that_does_not_tell_is_warmed_for_its_only_model_or_its_last():
    async with in_front_of(server := Swapping("small")) as app:
        assert await is_warmed(app, server, "small")
    async with in_front_of(server := Swapping("small", "large", loaded="large")) as app:
        assert not await is_warmed(app, server, "small")
        said(await app.complete(asking("Hi", model="large")))
        assert [await is_warmed(app, server, each) for each in ("small", "large")] == [False, True]


async def test_a_message_waits_for_its_warm_up_since_an_abort_would_lose_that():
    class Slow(Swapping):
        async def answer(self, body):
            await may_answer.wait()
            return await super().answer(body)

    may_answer = asyncio.Event()
    async with in_front_of(server := Slow("small")) as app:
        await app.hint(chat("", "small"))
        await eventually(lambda: server.requests)
        answer = asyncio.create_task(app.complete(chat("Why?", "small")))
        await eventually(lambda: app.metric("queue_depth", kind="reply"))
        assert (len(server.requests), app.metric("queue_depth", kind="typing")) == (1, 1)
        may_answer.set()
        assert said(await answer)
