import asyncio
from contextlib import AsyncExitStack

import httpx
import pytest

from benchmarks.loopback import free_port
from earlyfill import EarlyfillError
from tests.support.servers import ask, serve
from tests.support.stand_in import stand_in

KEY = "sk-a-key-that-must-not-leak"


def in_front_of(*urls, **settings):
    return serve("stand-in", backend="sglang", backend_url=urls, max_tokens=20, **settings)


@pytest.mark.parametrize("fault", [400, 401, 404, 429, 500, "hang", "die", "garbage", "cut"])
async def test_a_fault_is_a_backend_error_and_the_next_submit_works(engine, fault, caplog):
    async with (
        in_front_of(engine.url, backend_key=KEY, backend_timeout=1) as server,
        server.connect() as chat,
    ):
        await ask(chat, "one")
        engine.fault = fault
        with pytest.raises(EarlyfillError) as failure:
            await ask(chat, "two")
        engine.fault = None
        await ask(chat, "three")
    assert failure.value.code == "backend_error"
    assert [each["content"] for each in engine.requests[-1]["messages"][::2]] == ["one", "three"]
    assert engine.headers[-1]["authorization"] == f"Bearer {KEY}"
    assert KEY not in caplog.text + failure.value.message


@pytest.mark.parametrize("fault", [500, "die"])
async def test_failed_speculation_is_silent_and_backs_off(engine, fault, caplog):
    async with in_front_of(engine.url) as server, server.raw() as wire:
        engine.fault = fault
        async with asyncio.timeout(30):
            while not server.metric("shed_total", reason="fault"):
                await wire.send(
                    "input",
                    text=f"secret {len(engine.requests)} {asyncio.get_running_loop().time()}?",
                )
                await asyncio.sleep(0.05)
        engine.fault = None
        assert (await wire.turn("1", "why?"))["reason"] == "length"
    assert "secret" not in caplog.text


async def test_an_engine_may_come_up_after_the_server():
    port = free_port()
    async with (
        in_front_of(f"http://127.0.0.1:{port}") as server,
        server.connect() as chat,
        httpx.AsyncClient(trust_env=False) as http,
    ):
        assert (await http.get(f"{server.http}/healthz")).status_code == 503
        with pytest.raises(EarlyfillError, match="server failed"):
            await ask(chat, "why")
        async with stand_in(port):
            assert (await ask(chat, "why")).text
            assert (await http.get(f"{server.http}/healthz")).status_code == 200


async def test_a_conversation_sticks_to_a_replica_and_moves_when_it_fails(engine):
    async with (
        stand_in() as other,
        in_front_of(engine.url, other.url, affinity_header="X-Chat") as server,
        server.connect() as chat,
    ):
        await ask(chat, "one")
        await ask(chat, "two")
        home, spare = (engine, other) if "one" in engine.texts() else (other, engine)
        assert home.texts()[-2:] == ["one", "two"]
        home.fault = 500
        await ask(chat, "three")
        home.fault = None
        await ask(chat, "four")
    assert spare.texts()[-2:] == ["three", "four"]
    assert len(spare.requests[-1]["messages"]) == 7
    assert home.headers[-1]["x-chat"] == spare.headers[-1]["x-chat"] != chat.ready.session


async def test_healthz_notices_a_dead_engine_without_a_failed_reply():
    async with AsyncExitStack() as running, httpx.AsyncClient(trust_env=False) as http:
        engine = await running.enter_async_context(stand_in())
        async with in_front_of(engine.url) as server, asyncio.timeout(30):
            assert (await http.get(f"{server.http}/healthz")).status_code == 200
            await running.aclose()
            while (await http.get(f"{server.http}/healthz")).status_code != 503:  # noqa: ASYNC110
                await asyncio.sleep(0.1)
