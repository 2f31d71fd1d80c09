"""A request that works with the engine alone also works through earlyfill."""

import asyncio
import gzip
import json
import random

import pytest
import websockets
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from earlyfill.wire import WIRES
from tests.support.application import application, asking, chunks_of, in_front_of_a_service, said
from tests.support.one_slot import in_front_of_one_slot
from tests.support.servers import serve, site

HALF_AN_EMOJI = json.dumps(asking("12 passed \ud83c")).encode()
UNREADABLE = [HALF_AN_EMOJI, b"", b"[]", b"\xff", b'{"a": NaN}', b'{"a":' * 5000, b"\xef\xbb\xbf{}"]


@pytest.mark.parametrize("wire", WIRES, ids=lambda each: each.path)
async def test_a_body_that_earlyfill_cannot_read_is_relayed_untouched(wire):
    async def echo(request):
        return Response(await request.body(), 201, {"x-was": request.headers["content-encoding"]})

    noise = random.Random(0).randbytes(3 * 2**20)  # as JSON, it would have too many values
    bodies = [*((each, "identity") for each in UNREADABLE), (gzip.compress(b"{}"), "gzip")]
    async with (
        site(Route(wire.path, echo, methods=["POST"])) as url,
        application(
            serve(None, api=True, backend="openai", backend_url=[url], mode="draft")
        ) as app,
    ):
        for data, encoding in [*bodies, (b"[," * 200_000 + noise, "zstd")]:
            answer = await app.http.post(
                wire.path, content=data, headers={"content-encoding": encoding}
            )
            assert (answer.status_code, answer.content == data) == (201, True)
            assert [answer.headers[each] for each in ("x-was", "x-earlyfill")] == [encoding, "miss"]


@pytest.mark.parametrize("is_chunked", [False, True])
async def test_an_offer_to_upgrade_is_declined_and_its_body_is_read(app, is_chunked):
    async def in_pieces():
        for piece in (data[:9], data[9:]):
            yield piece
            await asyncio.sleep(0.01)

    offer = {
        "Connection": "Upgrade, HTTP2-Settings",
        "Upgrade": "h2c",
        "HTTP2-Settings": "AAEAAEAA",
    }
    for text in ("why?", "x" * 300_000):  # on one connection
        data = json.dumps(asking(text)).encode()
        content = in_pieces() if is_chunked else data
        assert said(await app.http.post("/v1/chat/completions", content=content, headers=offer))
        assert app.service.requests[-1] == asking(text)
    assert (await app.http.get("/v1/models", headers=offer)).status_code == 200


def silent_but_for(comments):
    async def events():
        for _ in range(15):
            await asyncio.sleep(0.1)
            yield b": alive\n\n" * comments
        yield b'data: {"choices": [{"delta": {"content": "Four"}}]}\n\ndata: [DONE]\n\n'

    async def answer(_body):
        return StreamingResponse(events(), media_type="text/event-stream")

    return answer


async def test_keep_alives_keep_a_completion_from_the_timeout():
    async with in_front_of_a_service(backend_timeout=1) as app:
        app.service.answer = silent_but_for(comments=1)
        assert '"Four"' in (await app.complete(asking("why", stream=True))).text


async def test_the_operators_limit_is_named_when_it_ends_a_completion():
    async with in_front_of_a_service(backend_timeout=0.2) as app:
        app.service.flowing.clear()
        whole, streamed = [await app.complete(asking("why", stream=each)) for each in (False, True)]
    for error in (whole.json(), chunks_of(streamed)[-1]):
        assert "0.2 s, which is --backend-timeout" in error["error"]["message"]


async def test_by_default_no_timer_runs_against_a_silent_engine(app, monkeypatch):
    async def an_hour_later(body):
        loop = asyncio.get_running_loop()
        monkeypatch.setattr(loop, "time", lambda now=loop.time: now() + 3600)
        await asyncio.sleep(0.05)
        return await usual(body)

    usual, app.service.answer = app.service.answer, an_hour_later
    assert said(await app.complete(asking("why"), timeout=None))


async def test_a_websocket_for_responses_is_told_to_use_http(app):
    with pytest.raises(websockets.InvalidStatus) as refusal:
        await websockets.connect(app.server.url.replace("/ws", "/v1/responses"), proxy=None)
    assert refusal.value.response.status_code == 426


async def test_ollamas_clients_get_its_greeting_and_a_browser_the_chat():
    async with in_front_of_one_slot() as app:
        assert (await app.http.get("/")).text == "Ollama is running"
        assert (await app.http.head("/")).status_code == 200
        assert "<earlyfill-chat" in (await app.http.get("/", headers={"accept": "text/html"})).text
