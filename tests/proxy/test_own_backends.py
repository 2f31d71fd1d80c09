"""The OpenAI routes in front of the embedded engine and of a function, which relay nothing."""

import asyncio

import openai
import pytest

from earlyfill import Reasoning, ToolCall
from tests.support.application import application, asking, said
from tests.support.servers import eventually, serve, serve_function

TOOL = {"type": "function", "function": {"name": "find", "parameters": {"type": "object"}}}


def client(app):
    return openai.AsyncOpenAI(base_url=f"{app.server.http}/v1", api_key="none", max_retries=0)


@pytest.fixture
async def embedded(tiny, tmp_path):
    settings = {"max_tokens": 12, "cache_dir": tmp_path / "caches"}
    async with application(serve(tiny, api=True, **settings)) as app:
        yield app


async def test_the_openai_package_gets_the_models_reply(embedded, reference, tiny):
    expected = reference.reply("what is", max_tokens=5, system="the")
    body = asking("what is", max_completion_tokens=5, frequency_penalty=0)
    body["messages"].insert(0, {"role": "developer", "content": [{"type": "text", "text": "the"}]})
    async with client(embedded) as api:
        assert [model.id async for model in api.models.list()] == [tiny]
        whole = await api.chat.completions.create(**body)
        options = {"stream_options": {"include_usage": True}}
        async with api.chat.completions.stream(**body, **options) as stream:
            chunks = [event.chunk async for event in stream if event.type == "chunk"]
    assert whole.choices[0].message.content == expected
    assert whole.choices[0].finish_reason == chunks[-2].choices[0].finish_reason == "length"
    assert "".join(each.choices[0].delta.content or "" for each in chunks[:-1]) == expected
    assert whole.usage.total_tokens == chunks[-1].usage.prompt_tokens + 5


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.5, "seed": 7}])
async def test_a_drafted_reply_is_the_same(embedded, sampling):
    expected = said(await embedded.complete(asking("what is?", **sampling)))
    for text in ("what was?", "what", "what is?"):
        await embedded.hint(asking(text, **sampling))
        await asyncio.sleep(0.1)
    await eventually(lambda: embedded.metric("computed_tokens_total", kind="draft"))
    answer = await embedded.complete(asking("what is?", stream=True, **sampling))
    assert (said(answer), answer.headers["x-earlyfill"]) == (expected, "draft")


async def test_a_history_stays_cached_without_hints_and_only_for_its_user(embedded):
    async def cached(*texts, user):
        usage = (await embedded.complete(asking(*texts, user=user))).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    first = "what is the " * 20
    cold = await cached(first, user="ann")
    assert await cached(first, "the", "why", user="bob") == cold
    assert await cached(first, "the", "why", user="ann") > cold + 50


async def test_nothing_is_stored(tiny, tmp_path):
    async with application(serve(tiny, api=True, max_tokens=4, cache_dir=tmp_path / "kv")) as app:
        said(await app.complete(asking("what is the " * 30)))
    assert not list((tmp_path / "kv").rglob("*.*"))


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": [TOOL], "response_format": {"type": "json_object"}}, "not both"),
        (
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"schema": {"type": "dog"}},
                }
            },
            "schema",
        ),
        (asking([{"type": "image_url", "image_url": {"url": "data:,"}}]), "images"),
        (asking([{"type": "input_audio"}]), "messages.0.content"),
        ({"n": 2}, " n "),
        ({"logprobs": True}, "logprobs"),
        ({"presence_penalty": 1}, "presence_penalty"),
        ({"temperature": "hot"}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "king", "content": "a"}]}, "messages.0.role"),
        (asking("what is " * 1500), "context holds"),
        (asking("what is " * 100_000), "context holds"),
    ],
)
async def test_what_the_engine_cannot_do_is_a_400(embedded, fields, named):
    answer = await embedded.complete(asking("why", stream=True) | fields)
    assert (answer.status_code, answer.json()["error"]["type"]) == (400, "invalid_request_error")
    assert named in answer.json()["error"]["message"]


async def test_a_function_gets_tools_and_may_call_one():
    async def agent(request):
        yield Reasoning(request.user.id)
        if request.messages[-1].role == "tool":
            yield f"{request.messages[-2].parts[-1].name} gave {request.messages[-1].text}"
        else:
            yield ToolCall("call-1", request.tools[0].name, "{}")

    async with application(serve_function(agent, api=True)) as app, client(app) as api:
        body = asking("why", tools=[TOOL], user="ann")
        (choice,) = (await api.chat.completions.create(**body)).choices
        assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", "ann")
        result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "7"}
        body["messages"] += [choice.message.model_dump(), result]
        assert said(await app.complete(body)) == "find gave 7"


async def test_a_functions_side_effect_waits_for_the_completion():
    started, refunded = [], []

    async def agent(request):
        started.append(text := request.messages[-1].text)
        await request.submitted()
        refunded.append(text)
        yield "Done."

    async with application(serve_function(agent, api=True)) as app:
        for text in ("Refund 12?", "Refund 123?"):
            await app.hint(asking(text))
            await eventually(lambda text=text: text in started)
        assert not refunded
        answer = await app.complete(asking("Refund 123?"))
    assert (said(answer), answer.headers["x-earlyfill"]) == ("Done.", "draft")
    assert (len(started), refunded) == (2, ["Refund 123?"])


@pytest.mark.parametrize("stream", [False, True])
async def test_a_hang_up_stops_a_function(stream):
    states = []

    async def agent(_request):
        try:
            yield "One"
            states.append("running")
            await asyncio.sleep(3600)
        finally:
            states.append("stopped")

    async with application(serve_function(agent, api=True)) as app:
        asked = asyncio.create_task(app.complete(asking("why", stream=stream)))
        await eventually(lambda: states)
        asked.cancel()
        await eventually(lambda: "stopped" in states)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_functions_failure_is_an_error_that_the_package_raises(stream):
    async def agent(_request):
        yield "One"
        raise RuntimeError

    async def read(api):
        answer = await api.chat.completions.create(**asking("why", stream=stream))
        return [chunk async for chunk in answer]

    async with application(serve_function(agent, api=True)) as app, client(app) as api:
        with pytest.raises(openai.APIError, match="assistant failed"):
            await read(api)


async def test_a_request_may_have_only_a_system_message(embedded):
    async def agent(request):
        yield request.messages[0].role

    body = {"messages": [{"role": "system", "content": "Greet the caller."}]}
    assert said(await embedded.complete(body))
    async with application(serve_function(agent, api=True)) as app:
        assert said(await app.complete(body)) == "system"
