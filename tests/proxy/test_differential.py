"""Generated requests and oddly shaped answers give the same status and bytes as directly."""

import asyncio
import gzip
import json
import random

import pytest
from starlette.responses import StreamingResponse

from benchmarks.service import Service
from tests.support.application import asking, in_front_of_a_service
from tests.support.servers import eventually

TEXTS = ["Why?", "日本語は?", 'A "quote" \\ and \u2028 a\r\nbreak?', "<|im_end|> 🙂?", "\ud83c?"]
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
ENCODINGS = [*["utf-8"] * 5, "utf-8-sig", "utf-16", "gzip"]
ASKED_WITH = {"Upgrade": "h2c", "x-tenant": "a", "content-type": "text/plain", "traceparent": "1"}
ANSWERED_WITH = {
    **{"x-codex-turn-state": "a b", "location": "/v1/other", "www-authenticate": "Bearer"},
    **{"server-timing": "engine;dur=3", "cache-control": "no-cache", "link": "<a>; rel=b"},
}


class Lenient(Service):
    """It reads any encoding, and text that isn't valid Unicode."""

    async def _complete(self, request):
        data = await request.body()
        is_packed = request.headers.get("content-encoding") == "gzip"
        self.requests.append(body := json.loads(gzip.decompress(data) if is_packed else data))
        return await respond(body)


def spelt_by_client(rng, body):
    headers = dict(rng.sample(sorted(ASKED_WITH.items()), rng.choice([0, 0, 0, 1, 2])))
    headers |= {"Connection": "Upgrade"} if "Upgrade" in headers else {}
    if (encoding := rng.choice(ENCODINGS)) == "gzip":
        return gzip.compress(json.dumps(body).encode()), headers | {"content-encoding": "gzip"}
    text = json.dumps(body, ensure_ascii=rng.random() < 0.5)
    return text.encode(encoding, "surrogatepass"), headers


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
    rng = random.Random(data)
    headers = {"content-type": kind, **dict(rng.sample(sorted(ANSWERED_WITH.items()), 2))}
    if rng.random() < 0.1:  # half a character
        data = data.replace("é".encode(), b"\xc3").replace(b"\\u00e9", b"\\ud83c")
    if rng.random() < 0.2:
        data, headers["content-encoding"] = gzip.compress(data), "gzip"

    async def pieces():
        for at in range(0, len(data), size := 1 + len(data) % 61):
            yield data[at : at + size]
            await asyncio.sleep(0)

    return StreamingResponse(pieces(), status, headers)


def seen_in(answer, direct):
    names = [each for each in ("content-type", *ANSWERED_WITH) if each in direct.headers]
    return answer.status_code, [answer.headers.get(each) for each in names], answer.content


@pytest.mark.parametrize("seed", range(3))
async def test_earlyfill_changes_no_status_no_header_and_no_byte(seed, monkeypatch):
    monkeypatch.setattr("earlyfill.backends.http.replica._FIRST_PAUSE", 0)
    rng, outcomes, path = random.Random(seed), set(), "/v1/chat/completions"
    async with in_front_of_a_service(Lenient(), draft_requests=100) as app:
        for number in range(80):
            body = request_of(rng, number)
            hinting = rng.choice(["none", "done", "done", "just", "other"])
            channel, asked = {"X-Earlyfill-Channel": str(number)}, len(app.service.requests)
            if hinting != "none":
                hinted = json.dumps(body if hinting != "other" else request_of(rng, number))
                hint = await app.http.post("/v1/chat/hints", content=hinted, headers=channel)
                assert hint.status_code == (400 if "\\ud83c?" in hinted else 202)
            if hinting == "done" and hint.is_success:
                await eventually(lambda asked=asked: len(app.service.requests) > asked)
                await eventually(lambda: not app.metric("queue_depth", kind="typing"))
            data, headers = spelt_by_client(rng, body)
            through = await app.http.post(path, content=data, headers=headers | channel)
            direct = await app.http.post(app.service_url + path, content=data, headers=headers)
            assert seen_in(through, direct) == seen_in(direct, direct), body
            outcomes.add((through.headers["x-earlyfill"], bool(body.get("stream"))))
            await app.withdraw(str(number))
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
