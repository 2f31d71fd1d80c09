"""Generated requests and oddly shaped answers give the same status and bytes as directly."""

import asyncio
import json
import random

import pytest
from starlette.responses import StreamingResponse

from tests.support.application import asking
from tests.support.servers import eventually

TEXTS = ["Why?", "日本語は?", 'A "quote" \\ and \u2028 a\r\nbreak?', "<|im_end|> 🙂?"]
FIELDS = {
    "temperature": [0, 0.5, None],
    "seed": [-1, 2**70],
    "stop": ["a", ["b"]],
    "n": [2],
    "user": ["ann", "bob"],
    "tools": [[{"type": "function", "function": {"name": "f"}}], [{"type": "custom"}]],
    "never_heard_of": [{"b": [1.5, None], "a": {}}],
}
FORMS = [{}, {"stream": False}, {"stream": True}, {"stream": True, "stream_options": {"x": 1}}]
CALL = {"id": "1", "function": {"name": "f", "arguments": "{"}}
DELTAS = [
    *({"content": each} for each in ("Four", "é\u2028\u0085", None, 7, [{"text": "a"}], [None])),
    {"tool_calls": [CALL]},
    {"tool_calls": [CALL | {"index": 0}, {"function": None}]},
    {"reasoning_details": [{"signature": "x"}], "thought": "hm"},
    {"refusal": "No."},
]
USAGES = [None, "many", [], {"prompt_tokens": "9"}, {"prompt_tokens": 9, "completion_tokens": 2}]
NOISE = [": keep-alive", "event: ping\ndata: {}", "id: 7\nretry: x", "data: not JSON", "data: [1]"]


def request_of(rng, number):
    text = f"{number} {rng.choice(TEXTS)}"
    last = rng.choice([text, [{"type": "text", "text": text}]])
    fields = {name: rng.choice(FIELDS[name]) for name in rng.sample(sorted(FIELDS), 2)}
    return asking(*["hi", "Hello."] * rng.randrange(2), last, **fields, **rng.choice(FORMS))


def answer_to(body):
    """It depends on all of the request, but for the field that only an early one has."""
    rng = random.Random(
        json.dumps(body | {"store": None, "stream": bool(body.get("stream"))}, sort_keys=True)
    )
    indent = rng.choice([None, None, 0]) if not body.get("stream") else None

    def spelt(**fields):
        return json.dumps(fields, ensure_ascii=rng.random() < 0.5, indent=indent)

    if rng.random() < 0.15:
        data = rng.choice([spelt(error={"message": "No."}), "<html>", ""])
        return rng.choice([200, 400, 404, 422, 500]), "application/json", data.encode()
    ending = {"finish_reason": rng.choice(["stop", "stop", "length", "content_filter", None])}
    if not body.get("stream"):
        choices = [{"message": rng.choice(DELTAS)} | ending]
        data = "\n " * rng.randrange(3) + spelt(choices=choices, usage=rng.choice(USAGES))
        return 200, "application/json; charset=utf-8", data.encode()
    chunks = [spelt(choices=[{"delta": rng.choice(DELTAS)}]) for _ in range(rng.randrange(5))]
    chunks.append(spelt(choices=[{"delta": {}} | ending], usage=rng.choice(USAGES)))
    chunks += rng.choice([["[DONE]"], ["[DONE]"], [], [spelt(error="late")]])
    events = [rng.choice(["data: ", "data:", "event: chunk\ndata: "]) + each for each in chunks]
    for each in rng.sample(NOISE, 2):
        events.insert(rng.randrange(len(events)), each)
    text = "\n\n".join(events) + rng.choice(["\n\n", "\n", ""])
    return 200, "text/event-stream", text.replace("\n", rng.choice(["\n", "\r\n"])).encode()


async def respond(body):
    status, kind, data = answer_to(body)

    async def pieces():
        for at in range(0, len(data), size := 1 + len(data) % 61):
            yield data[at : at + size]
            await asyncio.sleep(0)

    return StreamingResponse(pieces(), status, {"content-type": kind})


@pytest.mark.parametrize("seed", range(3))
async def test_earlyfill_changes_no_status_and_no_byte(app, seed, monkeypatch):
    monkeypatch.setattr("earlyfill.backends.http.replica._FIRST_PAUSE", 0)
    rng, outcomes, app.service.answer = random.Random(seed), set(), respond
    for number in range(60):
        body, hinting = (
            request_of(rng, number),
            rng.choice(["none", "done", "done", "just", "other"]),
        )
        channel, asked = str(number), len(app.service.requests)
        if hinting != "none":
            await app.hint(body if hinting != "other" else request_of(rng, number), channel)
        if hinting == "done":
            await eventually(lambda asked=asked: len(app.service.requests) > asked)
            await eventually(lambda: not app.metric("queue_depth", kind="typing"))
        through = await app.complete(body, headers={"X-Earlyfill-Channel": channel})
        direct = await app.http.post(f"{app.service_url}/v1/chat/completions", json=body)
        seen = [(a.status_code, a.headers["content-type"], a.content) for a in (through, direct)]
        assert seen[0] == seen[1], body
        outcomes.add((through.headers["x-earlyfill"], bool(body.get("stream"))))
        await app.withdraw(channel)
    assert outcomes >= {("draft", False), ("draft", True), ("miss", False), ("miss", True)}


@pytest.mark.parametrize("hinted", [False, True])
async def test_keep_alives_arrive_while_the_engine_is_still_thinking(app, hinted):
    sent = asyncio.Queue()

    async def events():
        while data := await sent.get():
            yield data

    async def answer(_body):
        return StreamingResponse(events(), media_type="text/event-stream")

    app.service.answer, body = answer, asking("why?", stream=True)
    if hinted:
        await app.hint(body)
        await app.drafted("why?")
    async with app.http.stream("POST", "/v1/chat/completions", json=body) as streamed:
        received = streamed.aiter_bytes()
        for data in (b": thinking\n\n", b"event: ping\ndata: {}\n\n"):
            sent.put_nowait(data)
            assert await anext(received) == data
    assert streamed.headers["x-earlyfill"] == ("draft" if hinted else "miss")
