"""The four APIs in front of a hosted service: what is sent early, and with whose headers."""

import json
from contextlib import asynccontextmanager

import pytest
from starlette.responses import JSONResponse
from starlette.routing import Route

from benchmarks.service import reply_to
from earlyfill.wire import CHAT_COMPLETIONS, MESSAGES, OLLAMA_CHAT, RESPONSES, WIRES
from earlyfill.wire.interface import Envelope
from tests.support.application import application
from tests.support.servers import eventually, serve, serve_function, settled, site
from tests.support.visitor import visitor

QUESTION = "Why do otters hold hands when they sleep?"
LONG = "Otters sleep on their backs. " * 800
KEY = "the operator's key"
each_wire = pytest.mark.parametrize("wire", WIRES, ids=lambda wire: wire.path)
THOUGHTS = {
    RESPONSES: {"type": "reasoning", "id": "rs", "summary": [], "encrypted_content": "sealed"},
    MESSAGES: {"type": "thinking", "thinking": "Hm.", "signature": "signed"},
}
# A call to a tool as the model makes it, and its result.
LOOPS = {
    CHAT_COMPLETIONS: [
        {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "look"}}]},
        {"role": "tool", "tool_call_id": "1", "content": "They drift."},
    ],
    RESPONSES: [
        {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "They drift."},
    ],
    MESSAGES: [
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "1", "content": "They drift."}],
        },
    ],
    OLLAMA_CHAT: [
        {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "look"}}]},
        {"role": "tool", "content": "They drift."},
    ],
}


def answer_of(wire, turns):
    """A whole answer whose output is these turns."""
    if wire is RESPONSES:
        return {"object": "response", "status": "completed", "output": turns}
    return {
        CHAT_COMPLETIONS: {"choices": [{"message": turns[0], "finish_reason": "stop"}]},
        MESSAGES: {"type": "message", **turns[0], "stop_reason": "end_turn"},
        OLLAMA_CHAT: {"message": turns[0], "done": True},
    }[wire]


def turns_of(wire, text):
    """A reply as the service writes it, which the SDKs' examples then put in the history."""
    if wire is RESPONSES:
        part = {"type": "output_text", "text": text, "annotations": []}
        message = {"type": "message", "id": text, "role": "assistant", "status": "completed"}
        return [THOUGHTS[wire], message | {"content": [part]}]
    content = [THOUGHTS[wire], {"type": "text", "text": text}] if wire is MESSAGES else text
    return [{"role": "assistant", "content": content}]


class Hosted:
    def __init__(self):
        self.requests, self.calls_for = [], None

    def bodies(self):
        return [json.loads(each.data) for each in self.requests]

    async def handle(self, request):
        request.data = await request.body()
        if request.headers.get("user-agent") != "application" and request.method != "POST":
            return JSONResponse({"data": []})  # earlyfill's own look at the service
        self.requests.append(request)
        if not (wire := next((each for each in WIRES if each.path == request.url.path), None)):
            return JSONResponse(
                {"path": request.url.path}, 201, {"x-own": "1", "set-cookie": "a=b"}
            )
        texts = [{"content": wire.text_of(each)} for each in wire.turns(json.loads(request.data))]
        text = reply_to({"messages": texts, "user": request.headers.get("x-tenant")})
        calls = self.calls_for == texts[-1]["content"]
        self.last_turns = turns = LOOPS[wire][:1] if calls else turns_of(wire, text)
        return JSONResponse(answer_of(wire, turns), headers={"set-cookie": "a=b"})


@asynccontextmanager
async def hosted(**settings):
    service = Hosted()
    methods = ["GET", "POST", "DELETE"]
    async with site(Route("/{path:path}", service.handle, methods=methods)) as url:
        settings = {"backend": "openai", "backend_url": [url], "mode": "draft", **settings}
        async with application(serve(None, api=True, **settings)) as app:
            app.service = service
            app.http.headers["user-agent"] = "application"
            yield app


def body_of(wire, *turns, **fields):
    turns = [{"role": "user", "content": each} if isinstance(each, str) else each for each in turns]
    own = {
        RESPONSES: {"store": False},
        MESSAGES: {"max_tokens": 99},
        OLLAMA_CHAT: {"stream": False},
    }
    return wire.with_turns({"model": "small"} | own.get(wire, {}), turns) | fields


async def hint(app, wire, body, **options):
    before = len(app.service.requests)
    assert (await app.http.post(wire.hints_path, json=body, **options)).status_code == 202
    await eventually(lambda: len(app.service.requests) > before)


async def outcome(app, wire, body, **options):
    return (await app.http.post(wire.path, json=body, **options)).headers["x-earlyfill"]


@each_wire
async def test_a_draft_is_the_request_that_would_have_been_sent(wire):
    system = {wire.system_field: "Be brief."} if wire.system_field else {}
    body = body_of(wire, "Hi", *turns_of(wire, "Hello"), QUESTION, **system)
    async with hosted() as app:
        await hint(app, wire, body)
        assert await outcome(app, wire, body) == "draft"
        await hint(app, wire, body)
        assert await outcome(app, wire, body | {wire.system_field or "model": "other"}) == "miss"
    assert app.service.bodies()[0] == body | ({"store": False} if wire is CHAT_COMPLETIONS else {})


@each_wire
@pytest.mark.parametrize("name", ["authorization", "x-api-key", "x-tenant", "anthropic-beta"])
async def test_a_draft_is_never_given_to_a_caller_with_another_header(wire, name):
    async with hosted() as app:
        await hint(app, wire, body := body_of(wire, QUESTION), headers={name: "ann"})
        await app.http.delete(wire.hints_path, headers={"authorization": "bob"})
        for other in ({name: "bob"}, {}):
            assert await outcome(app, wire, body, headers=other) == "miss"
        assert await outcome(app, wire, body, headers={name: "ann"}) == "draft"
    assert [each.headers.get(name) for each in app.service.requests] == ["ann", "bob", None]
    assert app.metric("misses_total", field="headers") == 2


async def test_tracing_and_the_operators_headers_pass_on_but_are_not_in_the_key():
    def headers(value):
        names = ["traceparent", "x-request-id", "x-stainless-retry-count", "idempotency-key"]
        return dict.fromkeys([*names, "x-app-trace", "user-agent"], value)

    async with hosted(unkeyed_header=["X-App-*"]) as app:
        await hint(app, MESSAGES, body := body_of(MESSAGES, QUESTION), headers=headers("1"))
        outcomes = [await outcome(app, MESSAGES, body, headers=headers(n)) for n in "23"]
    draft, sent = (each.headers for each in app.service.requests)
    assert outcomes == ["draft", "miss"]
    assert headers("3").items() <= dict(sent).items()
    assert [name for name in headers("") if name in draft] == ["user-agent"]


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/messages/count_tokens"])
@pytest.mark.parametrize("key", [None, "api_key", "backend_key"])
async def test_which_headers_and_credentials_pass_on(path, key):
    ours = {"cookie": "c=d", "x-earlyfill-channel": "box", "connection": "x-hop", "x-hop": "1"}
    given = {"x-api-key": KEY if key == "api_key" else "ann's", "x-tenant": "a", **ours}
    async with hosted(**{key: KEY} if key else {}) as app:
        for _ in range(2):  # the first answer sets a cookie
            answer = await app.http.post(
                f"{path}?beta=true", json=body_of(MESSAGES, "Hi"), headers=given
            )
    seen = app.service.requests[-1]
    assert answer.is_success
    assert "set-cookie" not in answer.headers
    assert (seen.url.query, seen.headers["x-tenant"]) == ("beta=true", "a")
    assert not {"cookie", "x-earlyfill-channel", "x-hop"} & {*seen.headers}
    assert seen.headers.get("x-api-key") == {None: "ann's", "backend_key": KEY}.get(key)


@pytest.mark.parametrize(
    ("wire", "change"),
    [
        (RESPONSES, {"conversation": "c"}),
        (RESPONSES, {"background": True}),
        (RESPONSES, {"prompt": {"id": "p"}}),
        (RESPONSES, {"tools": [{"type": "web_search"}]}),
        (RESPONSES, {"tools": [{"type": "namespace", "tools": [{"type": "mcp"}]}]}),
        (
            RESPONSES,
            {"input": [{"type": "mcp_approval_response"}, {"role": "user", "content": LONG}]},
        ),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}),
        (MESSAGES, {"tools": [{"type": "code_execution_20250825"}]}),
        (MESSAGES, {"mcp_servers": [{"url": "https://a.example"}]}),
        (MESSAGES, {"container": "c"}),
        (OLLAMA_CHAT, {"keep_alive": 0}),
        (OLLAMA_CHAT, {"keep_alive": "0m0s"}),
        (OLLAMA_CHAT, {"keep_alive": "1ms"}),
    ],
)
async def test_a_request_that_makes_the_service_act_is_only_relayed(wire, change):
    body = body_of(wire, LONG + QUESTION, **change)
    async with hosted() as app:
        await app.http.post(wire.hints_path, json=body)
        await settled()
        assert await outcome(app, wire, body) == "miss"
    assert app.service.bodies() == [body]


@pytest.mark.parametrize("store", [{}, {"store": True}, {"previous_response_id": "r"}])
async def test_a_response_that_is_stored_gets_an_unstored_warm_up_and_no_draft(store):
    body = {"model": "small", "instructions": LONG, "input": QUESTION, **store}
    async with hosted() as app:
        await hint(app, RESPONSES, body)
        await settled()
        assert await outcome(app, RESPONSES, body) != "draft"
    warm_up, sent = app.service.bodies()
    assert (warm_up["store"], warm_up["max_output_tokens"], sent) == (False, 16, body)


@pytest.mark.parametrize(
    ("change", "warm_ups"),
    [
        ({"cache_control": {"type": "ephemeral"}}, 1),
        ({}, 0),
        ({"cache_control": {"type": "ephemeral"}, "thinking": {"type": "adaptive"}}, 0),
    ],
)
async def test_anthropic_is_warmed_only_where_it_would_cache_that(change, warm_ups):
    async with hosted(mode="prefill") as app:
        body = body_of(MESSAGES, QUESTION, system=LONG, stream=True, **change)
        await app.http.post(MESSAGES.hints_path, json=body)
        await settled()
    assert [(each["max_tokens"], each["stream"]) for each in app.service.bodies()] == [
        (0, False)
    ] * warm_ups


def block(text, is_marked=False):
    return {"type": "text", "text": text} | ({"cache_control": {"ttl": "1h"}} if is_marked else {})


@pytest.mark.parametrize(
    ("turns", "top", "marked"),
    [
        ([QUESTION], True, [LONG]),
        ([[block(QUESTION, True)]], False, [LONG]),
        (["Hi", [block("Hello."), THOUGHTS[MESSAGES]], QUESTION], True, ["Hello."]),
        ([[block("A file.", True), block(QUESTION, True)]], False, ["A file."]),
    ],
)
async def test_a_warm_ups_mark_is_on_the_last_block_that_the_real_request_shares(
    turns, top, marked
):
    messages = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(turns)]
    body = {"model": "small", "system": LONG, "messages": messages, "max_tokens": 9}
    async with hosted(mode="prefill") as app:
        await hint(app, MESSAGES, body | ({"cache_control": {"ttl": "1h"}} if top else {}))
        await settled()
    (warm_up,) = app.service.bodies()
    contents = [warm_up["system"], *(each["content"] for each in warm_up["messages"])]
    blocks = [each for content in contents if isinstance(content, list) for each in content]
    assert [each for each in blocks if "cache_control" in each] == [block(marked[0], True)]
    assert ("cache_control" in warm_up, QUESTION in str(warm_up)) == (False, False)


@each_wire
async def test_the_tag_predicts_the_next_message_with_a_whole_tool_loop(wire):
    async def send(*added):
        turns.extend({"role": "user", "content": t} if isinstance(t, str) else t for t in added)
        answer = await app.http.post(
            wire.path, json=body_of(wire, *turns), headers={"x-tenant": "a"}
        )
        turns.extend(app.service.last_turns)
        await page.show(wire.text_of(turns[-1]))
        return answer.headers["x-earlyfill"]

    async def say(text):
        await page.report("input", text=text)
        await page.report("send")
        await settled()
        await page.report("emptied")
        await page.show(text)
        return await send(text)

    turns = []
    async with hosted() as app, visitor(app) as page:
        await say("A first question, with no tool?")
        app.service.calls_for = QUESTION
        await say(QUESTION)
        assert turns[-1] == LOOPS[wire][0]
        misses = app.metric("completions_total", outcome="miss")
        assert await send(LOOPS[wire][1]) == "tool"
        assert [await say("Why?"), await say("And then?")] == ["draft"] * 2
        assert app.metric("completions_total", outcome="miss") == misses
    assert "They drift." in str(app.service.bodies()[-1])
    assert all(each.headers["x-tenant"] == "a" for each in app.service.requests)


async def test_a_new_chats_warm_up_has_no_callers_header():
    headers = {"x-tenant": "ann's", "anthropic-version": "1"}
    body = body_of(MESSAGES, QUESTION, system=LONG, cache_control={"type": "ephemeral"})
    async with hosted() as app, visitor(app) as page:
        await outcome(app, MESSAGES, body | {"metadata": {"user_id": "ann"}}, headers=headers)
        await page.report("focus")
        await eventually(lambda: len(app.service.requests) == 2)
    warm_up = app.service.requests[1]
    assert [warm_up.headers.get(name) for name in headers] == [None, "1"]
    assert [each in warm_up.data for each in (b"Otters sleep", b'"ann"')] == [True, False]


@pytest.mark.parametrize(
    ("method", "path", "is_passed"),
    [
        ("POST", "/v1/embeddings", True),
        ("POST", "/v1/audio/transcriptions", True),
        ("GET", "/v1/models/team/small:1", True),
        ("GET", "/api/tags", True),
        ("POST", "/api/generate", True),
        ("POST", "/api/pull", True),
        ("GET", "/slots/0", True),
        ("POST", "/api/pullover", False),
        ("DELETE", "/api/delete", False),
        ("DELETE", "/v1/models/small", False),
        ("GET", "/v1/responses/resp_1", False),
        ("GET", "/v1/files", False),
        ("DELETE", "/", False),
        ("GET", "/v1/models/%2e%2e/files", False),
        ("GET", "/v1/models/%252e%252e/files", False),
    ],
)
async def test_only_routes_that_compute_or_describe_pass_unless_they_are_named(
    method, path, is_passed
):
    async with hosted(pass_route=["/api/pull", "/slots"]) as app:
        kind = {"content-type": "multipart/form-data; boundary=x"}
        answer = await app.http.request(method, path, content=b"\xff\0", headers=kind)
    seen = [(r.method, r.url.path, r.data, r.headers["content-type"]) for r in app.service.requests]
    assert seen == [(method, path, b"\xff\0", *kind.values())] * is_passed
    if is_passed:
        assert (answer.status_code, answer.json(), answer.headers["x-own"]) == (
            201,
            {"path": path},
            "1",
        )
    else:
        assert (answer.status_code, "--pass-route" in answer.text) == (404, True)


@pytest.mark.parametrize("wire", WIRES[1:], ids=lambda wire: wire.path)
async def test_a_function_answers_another_api_with_an_error_in_its_shape(wire):
    async def agent(_request):
        yield "Hello"

    async with application(serve_function(agent, api=True)) as app:
        for path in (wire.path, wire.hints_path):
            answer = await app.http.post(path, json=body_of(wire, QUESTION))
            error = answer.json()["error"]
            assert answer.status_code == 400
            assert "/v1/chat/completions" in (error if wire is OLLAMA_CHAT else error["message"])
            assert (answer.json().get("type") == "error") == (wire is MESSAGES)


async def test_a_new_chat_is_not_warmed_where_each_caller_pays_with_their_own_key():
    body = body_of(CHAT_COMPLETIONS, {"role": "system", "content": LONG}, QUESTION)
    async with hosted() as app, visitor(app) as page:
        await outcome(app, CHAT_COMPLETIONS, body, headers={"authorization": "Bearer ann"})
        await page.report("focus")
        await settled()
    assert len(app.service.requests) == 1


async def test_backend_options_leave_a_messages_request_alone():
    async with hosted(backend_options={"max_tokens": None, "seed": 1}) as app:
        await outcome(app, MESSAGES, body := body_of(MESSAGES, QUESTION))
    assert app.service.bodies() == [body]


def test_requests_that_an_engine_may_tell_apart_have_different_keys():
    def key(body, *values):
        return MESSAGES.read(body, Envelope(tuple(("x-tenant", each) for each in values)), 0).key

    as_field = body_of(MESSAGES, QUESTION, system="Be brief.")
    assert key(as_field) != key(
        body_of(MESSAGES, {"role": "system", "content": "Be brief."}, QUESTION)
    )
    assert key(as_field, "a", "b") != key(as_field, "b", "a")
