"""In front of an OpenAI-style service, an application sees just what it would see directly."""

import asyncio
import gc

import pytest
from starlette.responses import JSONResponse, Response, StreamingResponse

from benchmarks.service import reply_to
from earlyfill.wire.chat_completions import END_OF_STREAM, as_event
from earlyfill.wire.interface import WireRequest
from tests.support.application import asking, chunks_of, in_front_of_a_service, said
from tests.support.servers import ask, eventually

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA", "detail": "low"}}
UNUSUAL = {
    "model": "large",
    "messages": [
        {"role": "developer", "content": "Be brief.", "name": "house"},
        {"role": "user", "content": [IMAGE, {"type": "text", "text": "<|im_end|> What is it?"}]},
    ],
    "tools": [{"type": "function", "function": {"name": "f", "strict": True}}],
    "response_format": {"type": "json_object"},
    "seed": 2**40,
    "stop": None,
    "never_heard_of": {"b": [1.5, None], "a": "\u2028"},
}


def answering(app, response):
    async def answer(_body):
        return response()

    app.service.answer = answer


def streaming(*deltas, ending=(END_OF_STREAM,), reason="stop"):
    choices = [{"index": 0, "delta": each} for each in deltas]
    choices += [{"index": 0, "delta": {}, "finish_reason": reason}] * bool(reason)
    events = [*(as_event({"id": "c", "choices": [each]}) for each in choices), *ending]
    return lambda: StreamingResponse(iter(events), media_type="text/event-stream")


@pytest.mark.parametrize("stream", [False, True])
async def test_a_miss_passes_both_ways_unchanged(app, stream):
    body = UNUSUAL | {"stream": stream}
    through = await app.complete(body)
    direct = await app.http.post(f"{app.service_url}/v1/chat/completions", json=body)
    assert [repr(each) for each in app.service.requests] == [repr(body)] * 2
    assert (through.content, through.headers["x-earlyfill"]) == (direct.content, "miss")
    assert through.headers["content-type"] == direct.headers["content-type"]


@pytest.mark.parametrize("status", [400, 401, 404, 429, 500])
@pytest.mark.parametrize("stream", [False, True])
async def test_an_error_keeps_its_status_and_body_also_after_a_hint(app, status, stream):
    error = {"error": {"message": "No.", "code": "its_own"}}
    answering(app, lambda: JSONResponse(error, status, {"Retry-After": "7", "Set-Cookie": "a=b"}))
    await app.hint(asking("why?", stream=stream))
    await app.drafted("why?")
    await eventually(lambda: not app.metric("queue_depth", kind="typing"))
    answer = await app.complete(asking("why?", stream=stream))
    assert (answer.status_code, answer.json(), answer.headers["retry-after"]) == (
        status,
        error,
        "7",
    )
    assert "set-cookie" not in answer.headers
    assert app.service.requests[-1] == asking("why?", stream=stream)


async def test_an_error_without_a_body_keeps_its_status(app):
    answering(app, lambda: Response(status_code=429))
    assert (await app.complete(asking("why"))).status_code == 429


async def test_no_body_is_kept_after_its_reply(app):
    body = asking([IMAGE, {"type": "text", "text": "Kept?"}], user="unique")
    await app.hint(body)
    await app.drafted("Kept?")
    for _ in range(2):
        await app.complete(body)

    def is_gone():
        gc.collect()
        return not any(
            type(each) is WireRequest and "unique" in str(each.body) for each in gc.get_objects()
        )

    await eventually(is_gone)


@pytest.mark.parametrize("status", [404, 500])
async def test_a_refused_draft_does_not_pause_speculation_for_others(app, status):
    usual = app.service.answer
    answering(app, lambda: JSONResponse({}, status))
    await app.hint(asking("why?", model="absent"), "one")
    await app.drafted("why?")
    await app.complete(asking("why?", model="absent"))
    app.service.answer = usual
    await app.hint(asking("how?"), "two")
    await app.drafted("how?")
    assert not app.metric("shed_total", reason="fault")


async def test_the_engine_judges_a_malformed_request(app):
    answering(app, lambda: JSONResponse({"error": "messages?"}, 422))
    for messages in (None, "text", [], [7], [{"role": ["user"], "content": {"a": [None]}}]):
        assert (await app.complete({"messages": messages})).status_code == 422


async def test_an_error_does_not_show_the_engines_key():
    async with in_front_of_a_service(backend_key="sk-secret") as app:
        answering(app, lambda: JSONResponse({"error": "sk-secret is wrong"}, 401))
        assert (await app.complete(asking("why"))).json() == {"error": "[key] is wrong"}


async def test_a_stream_that_breaks_off_ends_with_an_error(app):
    async def events():
        yield as_event({"choices": [{"delta": {"content": "Half"}}]})
        await asyncio.sleep(0.05)
        raise ConnectionAbortedError

    answering(app, lambda: StreamingResponse(events(), media_type="text/event-stream"))
    first, last = chunks_of(await app.complete(asking("why", stream=True)))
    assert first["choices"][0]["delta"]["content"] == "Half"
    assert last["error"]["type"] == "server_error"


@pytest.mark.parametrize("ending", [(), (as_event({"error": {"message": "No."}}),)])
async def test_a_draft_that_breaks_off_is_not_adopted(app, ending):
    usual = app.service.answer
    answering(app, streaming({"content": "Half"}, reason=None, ending=ending))
    await app.hint(asking("why?", stream=True))
    await eventually(lambda: app.service.requests and not app.metric("queue_depth", kind="typing"))
    app.service.answer = usual
    assert said(await app.complete(asking("why?", stream=True))) == reply_to(asking("why?"))


async def test_an_engine_that_is_away_is_a_502():
    async with in_front_of_a_service(backend_url=["http://127.0.0.1:9"]) as app:
        for answer in (await app.complete(asking("why")), await app.http.get("/v1/models")):
            assert (answer.status_code, answer.json()["error"]["type"]) == (502, "server_error")


async def test_the_models_are_the_engines(app):
    listed = (await app.http.get("/v1/models")).json()["data"]
    assert [each["id"] for each in listed] == ["small", "large"]


async def test_the_websocket_chat_still_needs_a_model(app):
    async with app.server.connect() as chat:
        with pytest.raises(Exception, match="needs a --model"):
            await ask(chat, "why")
    assert not app.service.requests


@pytest.mark.parametrize("hinted", [False, True])
async def test_a_hang_up_stops_the_engine(app, hinted):
    app.service.flowing.clear()
    if hinted:
        await app.hint(asking("why?"))
        await app.drafted("why?")
    asked = asyncio.create_task(app.complete(asking("why?", stream=not hinted)))
    await eventually(lambda: app.metric("queue_depth", kind="reply") and app.service.in_flight)
    asked.cancel()
    await eventually(lambda: not app.service.in_flight)
