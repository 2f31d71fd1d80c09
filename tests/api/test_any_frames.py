"""Arbitrary frames in arbitrary order, from several connections that fight over conversations."""

import asyncio
import json
import logging
import random
from contextlib import suppress

import pytest
import websockets

from earlyfill.protocol import parse_server_message
from tests.support.servers import ask, eventually, serve
from tests.support.typing import random_text

ODD = [None, True, -1, 0, 10**30, 1.5, float("nan"), "", "\0", "\ud800", "x" * 999, [], {}, [[1]]]


def random_frame(rng, sessions):
    if rng.random() < 0.03:
        return rng.choice([rng.randbytes(8), "", "[" * 999, json.dumps(rng.choice(ODD))])
    options = {
        "seed": rng.choice([-5, 2**70]),
        "temperature": rng.choice([0, 1e-9, 100]),
        "top_p": rng.choice([1e-9, 1]),
        "stop": rng.choice(["e", []]),
    }
    id, text = rng.choice("abcdefgh"), random_text(rng, 20)
    replaces = rng.choice([None, None, *"ab"])
    message = rng.choice(
        [{"type": "input", "text": text, "keep": rng.randint(0, 40), "replaces": replaces}] * 8
        + [{"type": "submit", "id": id, "text": rng.choice([id, id, text]), "replaces": replaces}]
        * 5
        + [{"type": "hello", "protocol": 1, "session": rng.choice(sessions), "options": options}]
        * 4
        + [{"type": "cancel", "id": id}] * 3
        + [{"type": "delete"}]
    )
    if rng.random() < 0.15:
        target = options if "options" in message and rng.random() < 0.5 else message
        target[rng.choice([*target, "mode", "token", "reply_prefix"])] = rng.choice(ODD)
    return json.dumps(message)


async def listen(socket, sessions):
    streamed = {}
    with suppress(websockets.ConnectionClosed):
        async for frame in socket:
            message = parse_server_message(frame)
            if message.type == "ready":
                ids = [turn.id for turn in message.history]
                assert len(ids) == len(set(ids))
                sessions.append(message.session)
                streamed.clear()
            elif message.type == "delta":
                assert message.text
                streamed[message.id] = streamed.get(message.id, "") + message.text
            elif message.type == "done":
                assert streamed.pop(message.id, "") == message.text
            elif message.type == "error":
                assert message.code != "backend_error"


async def misbehave(server, rng, sessions):
    for _ in range(6):
        async with websockets.connect(server.url, proxy=None) as socket:
            listening = asyncio.create_task(listen(socket, sessions))
            with suppress(websockets.ConnectionClosed):
                for _ in range(rng.randint(0, 50)):
                    await socket.send(random_frame(rng, sessions[-4:]))
                    await asyncio.sleep(rng.choice([0, 0, 0.001, 0.01]))
            if rng.random() < 0.5:
                socket.transport.abort()
        await listening


@pytest.mark.parametrize("seed", range(8))
async def test_no_crash_no_hang_and_no_cache_left(
    tiny, reference, tmp_path, caplog, monkeypatch, seed
):
    monkeypatch.setattr("earlyfill.chat.registry.LINGER_SECONDS", 0.05)
    rng, sessions = random.Random(seed), [None]
    files = {"store": str(tmp_path / "chats.db"), "cache_dir": tmp_path / "caches"}
    async with serve(
        tiny, max_tokens=12, message_chars=500, kv_memory="256KiB", **(files if seed % 2 else {})
    ) as server:
        empty = server.metric("cache_bytes")
        await asyncio.gather(
            *(misbehave(server, random.Random(rng.random()), sessions) for _ in range(5))
        )
        async with server.connect() as chat:
            assert (await ask(chat, "why")).text == reference.reply("why", max_tokens=12)
        await eventually(
            lambda: server.metric("conversations") == server.metric("connections") == 0
        )
        await eventually(lambda: server.metric("cache_bytes") == empty)
        assert server.metric("turns_total", mode="draft", reason="length") > 1
    assert [each.message for each in caplog.records if each.levelno >= logging.ERROR] == []
