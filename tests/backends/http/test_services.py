"""Hosted services, as their docs describe them: what they refuse, and the shapes that they send."""

import pytest
from starlette.routing import Route

from earlyfill import Options
from tests.support.application import application, asking
from tests.support.scripted import chunk, refuses, says, stream
from tests.support.servers import ask, eventually, serve, site


def refusing(*fields):
    def answer(body):
        named = next((each for each in fields if each in body), None)
        return refuses(f"Unsupported parameter: '{named}'") if named else says()

    return answer


@pytest.mark.parametrize("mode", ["off", "draft"])
@pytest.mark.parametrize(
    "refused", [("seed",), ("max_tokens", "temperature", "stop"), ("stream_options", "seed")]
)
async def test_a_service_gets_only_fields_that_it_takes(service, refused, mode):
    service.answer = refusing(*refused)
    async with (
        service.serve(mode=mode, max_tokens=20) as server,
        server.connect(options=Options(stop=["."])) as chat,
    ):
        await ask(chat, "one")
        service.requests.clear()
        await chat.input("two?")
        await eventually(lambda: chat.status.drafted_tokens or mode == "off")
        done = await ask(chat, "two?")
    assert (done.text, done.stats.adoption == "whole") == ("Four", mode == "draft")
    assert not any(name in body for body in service.requests for name in refused)
    last = service.requests[-1]
    assert last["max_completion_tokens" if "max_tokens" in refused else "max_tokens"] == 20


async def test_a_refused_value_is_not_taken_for_a_refused_field(service):
    service.answer = lambda body: (
        refuses("max_tokens must be at least 16") if body.get("max_tokens") == 1 else says()
    )
    async with service.serve(mode="draft", max_tokens=20) as server, server.connect() as chat:
        await ask(chat, "why")
    assert service.requests[-1]["max_tokens"] == 20


async def test_null_removes_a_field_and_the_length_limit_still_holds(service):
    service.answer = refusing("seed", "temperature", "max_tokens", "max_completion_tokens")
    removed = dict.fromkeys(["seed", "temperature", "max_tokens"])
    async with (
        service.serve(backend_options=removed) as server,
        server.connect(options=Options(seed=1, temperature=0, max_tokens=2)) as chat,
    ):
        done = await ask(chat, "why")
    assert (done.text, done.reason, len(service.requests)) == ("Fo", "length", 1)


@pytest.mark.parametrize(
    ("listed", "model", "context"),
    [
        (refuses("x-api-key header is required", 401), "small", 128_000),
        ([{"id": "small", "context_length": 4096}, {"id": "large"}], "small", 4096),
        ([{"id": "small"}], None, 128_000),
        ({"data": [{"id": "small", "context_window": 8192}]}, None, 8192),
        ({"models": [{"name": "small"}]}, None, 128_000),
        ({"object": "list", "data": None}, "small", 128_000),
    ],
)
async def test_any_list_of_models_will_do(service, listed, model, context):
    service.routes["/v1/models"] = listed
    async with service.serve(model=model) as server, server.connect() as chat:
        assert (await ask(chat, "why")).text == "Four."
    assert (chat.ready.model, chat.ready.limits.context_tokens) == ("small", context)


THINKING_PART = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]}
TEXT_PART = {"type": "text", "text": "Four."}
IN_PARTS = chunk(content=[THINKING_PART]), chunk("stop", content=[TEXT_PART])
USAGE = {"prompt_tokens": 9, "completion_tokens": 2}


@pytest.mark.parametrize(
    ("answer", "reasoning", "reason", "prompt_tokens"),
    [
        (stream(*IN_PARTS), "Hm", "stop", None),
        (stream({"choices": []}, {"type": "ping"}, "Four.", chunk("eos")), "", "stop", None),
        (stream("Four.", chunk("model_length") | {"usage": USAGE}), "", "length", 9),
        (stream("Four.", chunk("stop") | {"x_groq": {"usage": USAGE}}), "", "stop", 9),
        (stream("Four."), "", "stop", None),
        (stream("Four.", end='data:{"choices": [{"finish_reason": "stop"}]}'), "", "stop", None),
        (stream(chunk(refusal="Four."), chunk("stop")), "", "stop", None),
    ],
)  # fmt: skip
async def test_streams_that_differ_from_openais(service, answer, reasoning, reason, prompt_tokens):
    service.answer = lambda _: answer
    async with service.serve() as server, server.connect() as chat:
        reply = await chat.submit("why")
        done = await reply.done()
    assert (reply.reasoning, done.text, done.reason) == (reasoning, "Four.", reason)
    assert done.stats.prompt_tokens == prompt_tokens


@pytest.mark.parametrize("pieces", [[chunk(reasoning_content="Hm")], ["\n"]])
async def test_an_empty_reply_is_never_sent_back_empty(service, pieces):
    def answer(body):
        if not all(each["content"].strip() for each in body["messages"]):
            return refuses("Assistant message must have either content or tool_calls")
        return stream(*pieces, chunk("length")) if len(body["messages"]) == 1 else says()

    service.answer = answer
    async with service.serve() as server, server.connect() as chat:
        assert not (await ask(chat, "why")).text.strip()
        assert (await ask(chat, "go on")).text == "Four."
    assert [each["role"] for each in service.requests[-1]["messages"]] == [
        "user",
        "assistant",
        "user",
    ]


@pytest.mark.parametrize(
    ("query", "header", "expected"),
    [
        ("api-version=2024-10-21&a=%2F", None, {"api-key": "key", "authorization": "Bearer key"}),
        ("a=b/", None, {"authorization": "Bearer key"}),
        ("a=b", "X-Key", {"x-key": "key"}),
    ],
)
async def test_an_address_keeps_its_query_and_azure_gets_its_key(query, header, expected):
    async def complete(request):
        keys = {name: value for name, value in request.headers.items() if "key" in value}
        return says() if (request.url.query, keys) == (query, expected) else refuses("No.", 401)

    async with site(Route("/deployments/d/chat/completions", complete, methods=["POST"])) as url:
        settings = {"backend_url": [f"{url}/deployments/d/?{query}"], "backend_key_header": header}
        serving = serve("small", api=True, backend="openai", backend_key="key", **settings)
        async with application(serving) as app, app.server.connect() as chat:
            assert (await ask(chat, "why")).text == "Four."
            assert (await app.complete(asking("why", stream=True))).status_code == 200
