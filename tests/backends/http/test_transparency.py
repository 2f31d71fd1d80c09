"""The official packages get the same from a real engine through earlyfill as directly."""

import asyncio
import json
import os
import re
import shutil
import subprocess
from contextlib import AsyncExitStack
from pathlib import Path

import agents
import anthropic
import httpx
import openai
import pytest
from ollama import AsyncClient, ResponseError

from earlyfill.wire import MESSAGES, OLLAMA_CHAT, RESPONSES
from tests.support.application import application, asking
from tests.support.programs import llama_server
from tests.support.servers import eventually, serve

QUESTION = asking("What is the capital of France?", model="smol", temperature=0, max_tokens=12)
NOTHING = {"type": "object", "properties": {}}
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": NOTHING}}]
# SmolLM2-135M knows no tools. This template shows it calls, which it then imitates.
CALL = '<tool_call>\n{"name": "weather", "arguments": {}}\n</tool_call>'
EXAMPLES = f"<|im_start|>user\nWeather?<|im_end|>\n<|im_start|>assistant\n{CALL}<|im_end|>\n" * 4
OLLAMA_TEMPLATE = (
    f"{{{{ if .Tools }}}}{EXAMPLES}{{{{ end }}}}"
    "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}{{ if .ToolCalls }}<tool_call>\n"
    '{{ range .ToolCalls }}{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}'
    "{{ end }}\n</tool_call>{{ end }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"
)
JINJA_TEMPLATE = (
    f"{{% if tools %}}{{% for tool in tools %}}{{{{ tool.function.name }}}}\n{{% endfor %}}"
    f"{EXAMPLES}"
    "{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}"
    "{% for call in m.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n'
    "</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CASES = {
    "text": QUESTION,
    "logprobs": QUESTION | {"logprobs": True, "max_tokens": 4},
    "a stop": QUESTION | {"stop": ["Paris"]},
    "a schema": QUESTION
    | {"response_format": {"type": "json_schema", "json_schema": {"name": "c", "schema": CITY}}},
    "a tool call": QUESTION | asking("Weather?", model="smol", tools=TOOLS, max_tokens=60),
}


@pytest.fixture(scope="module", params=["ollama", "llama-server"])
def real(request, ollama):
    if request.param == "ollama":
        model = {"from": "smol", "template": OLLAMA_TEMPLATE, "stream": False}
        model |= {"model": "smol:tools", "parameters": {"num_thread": 1}}
        httpx.post(f"{ollama.url}/api/create", json=model, trust_env=False).raise_for_status()
        yield "ollama", ollama.url
    else:
        with llama_server(request.getfixturevalue("gguf"), "--chat-template", JINJA_TEMPLATE) as s:
            yield "llama-server", s.url


@pytest.fixture
async def both(real):
    backend, url = real
    async with AsyncExitStack() as stack:
        app = await stack.enter_async_context(
            application(serve(None, api=True, backend=backend, backend_url=[url]))
        )
        clients = [
            openai.AsyncOpenAI(base_url=f"{base}/v1", api_key="none", max_retries=0)
            for base in (url, app.server.http)
        ]
        yield app, *[await stack.enter_async_context(each) for each in clients]


async def result(client, body, stream):
    """All but what differs between any two answers: ids, times and the cache's share."""
    create = client.chat.completions.with_raw_response.create
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    answer = await create(**body | {"model": "smol:tools"}, **options)
    pieces = [each async for each in answer.parse()] if stream else [answer.parse()]
    seen = []
    for piece in pieces:
        usage = piece.usage and (piece.usage.prompt_tokens, piece.usage.completion_tokens)
        seen.append({"object": piece.object, "model": piece.model, "usage": usage})
        for choice in piece.choices:
            said = choice.delta if stream else choice.message
            calls = [(c.function.name, c.function.arguments) for c in said.tool_calls or ()]
            tokens = choice.logprobs and [each.token for each in choice.logprobs.content]
            seen[-1] |= {"said": (said.role, said.content, calls, tokens, choice.finish_reason)}
    return seen, answer.headers.get("x-earlyfill")


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("case", CASES)
async def test_a_miss_and_a_draft_give_what_the_engine_gives(both, case, stream):
    app, direct, through = both
    expected, _ = await result(direct, CASES[case], stream)
    assert ("weather" in repr(expected)) == (case == "a tool call")
    assert await result(through, CASES[case], stream) == (expected, "miss")
    await through.post("/chat/hints", body=CASES[case] | {"model": "smol:tools"}, cast_to=str)
    await eventually(lambda: app.metric("queue_depth", kind="typing"))
    await asyncio.sleep(0.1)
    assert await result(through, CASES[case], stream) == (expected, "draft")


@pytest.mark.parametrize("stream", [False, True])
async def test_errors_and_models_are_the_engines(both, stream):
    async def errors(client):
        for change in ({"messages": "why"}, {"messages": [7]}, {"messages": [{"content": 7}]}):
            with pytest.raises(openai.APIStatusError) as raised:
                await client.chat.completions.create(**QUESTION | change, stream=stream)
            yield type(raised.value), raised.value.status_code, raised.value.body
        yield {model.id async for model in client.models.list()}

    _, direct, through = both
    assert [each async for each in errors(through)] == [each async for each in errors(direct)]


VARYING = re.compile(r"(^|_)id$|_at$|_duration$|cache|timings|^input_tokens$")
OTHER_APIS = {
    RESPONSES: (
        {"max_output_tokens": 60, "temperature": 0, "store": False},
        [{"type": "function", "name": "weather", "parameters": NOTHING}],
    ),
    MESSAGES: (
        {"max_tokens": 60, "temperature": 0},
        [{"name": "weather", "input_schema": NOTHING}],
    ),
    OLLAMA_CHAT: ({"options": {"num_predict": 60, "temperature": 0}}, TOOLS),
}


def steady(value):
    """Without ids and times, and without the counts that depend on the cache."""
    if isinstance(value, dict):
        return {name: steady(each) for name, each in value.items() if not VARYING.search(name)}
    return [*map(steady, value)] if isinstance(value, list) else value


async def call(wire, base, body, is_hint=False):
    """Return what the API's official package makes of the answer, or of the error."""
    try:
        if wire is OLLAMA_CHAT:
            async with AsyncClient(base, trust_env=False) as client:
                return await pieces_of(await client.chat(**body), body)
        if wire is RESPONSES:
            async with openai.AsyncOpenAI(
                base_url=f"{base}/v1", api_key="k", max_retries=0
            ) as client:
                if is_hint:
                    return await client.post("/responses/hints", body=body, cast_to=str)
                return await pieces_of(await client.responses.create(**body), body)
        async with anthropic.AsyncAnthropic(base_url=base, api_key="k", max_retries=0) as client:
            if is_hint:
                return await client.post(wire.hints_path, body=body, cast_to=str)
            named = {name: body[name] for name in ("model", "max_tokens", "messages", "stream")}
            return await pieces_of(await client.messages.create(**named, extra_body=body), body)
    except (openai.APIStatusError, anthropic.APIStatusError, ResponseError) as error:
        return type(error), error.status_code, steady(getattr(error, "body", str(error)))


async def pieces_of(answer, body):
    pieces = [each async for each in answer] if body["stream"] else [answer]
    return [steady(each.model_dump(warnings=False)) for each in pieces]


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("case", ["text", "a tool call", "an error"])
@pytest.mark.parametrize("wire", OTHER_APIS, ids=lambda wire: wire.path)
async def test_the_other_apis_give_what_the_engine_gives(real, both, wire, case, stream):
    (backend, url), (app, *_), (fields, tools) = real, both, OTHER_APIS[wire]
    text = "Weather?" if case == "a tool call" else "What is the capital of France?"
    fields = fields | {"model": "smol:tools", "stream": stream}
    body = wire.with_turns(fields, [{"role": "user", "content": text}])
    if case == "an error":
        body |= {"model": "none"} if backend == "ollama" else {wire.turns_field: [{"role": "?"}]}
    body |= {"tools": tools} if case == "a tool call" else {}
    expected = await call(wire, url, body)
    assert await call(wire, app.server.http, body) == expected
    if case == "an error" or (wire, backend) == (OLLAMA_CHAT, "llama-server"):
        assert isinstance(expected, tuple)
        return
    assert ("weather" if case == "a tool call" else "Paris") in repr(expected)
    if wire is OLLAMA_CHAT:  # its package has no public way to post to another route
        await app.http.post(wire.hints_path, json=body)
    else:
        await call(wire, app.server.http, body, is_hint=True)
    boxes = app.server.services.speculator._boxes
    await eventually(lambda: any(d.control.tokens for box in boxes for d in box.drafts.held()))
    assert await call(wire, app.server.http, body) == expected
    assert app.metric("completions_total", outcome="draft") == 1


@pytest.mark.parametrize("real", ["ollama"], indirect=True)
async def test_the_agents_sdk_runs_a_tool_loop(real, both):
    @agents.function_tool(is_enabled=lambda run, _: not run.context)  # or it might call for ever
    def weather(run: agents.RunContextWrapper) -> str:
        run.context.append("called")
        return "Sunny"

    async def run(client):
        agents.set_default_openai_client(client, use_for_tracing=False)
        settings = agents.ModelSettings(temperature=0, max_tokens=60)
        agent = agents.Agent("a", model="smol:tools", tools=[weather], model_settings=settings)
        result = await agents.Runner.run(agent, "Weather?", context=[], run_config=untraced)
        return [item.type for item in result.new_items], result.final_output

    untraced, (app, direct, through) = agents.RunConfig(tracing_disabled=True), both
    assert await run(through) == await run(direct)
    assert app.metric("completions_total", outcome="tool")


@pytest.mark.parametrize("real", ["ollama"], indirect=True)
async def test_the_ai_sdks_default_provider_runs_a_tool_loop(real, both, ai_sdk):
    async def run(base):
        environment = os.environ | {"OPENAI_BASE_URL": f"{base}/v1", "OPENAI_API_KEY": "k"}
        command = ["node", ai_sdk / "loop.js"]
        return json.loads(
            await asyncio.to_thread(subprocess.check_output, command, env=environment)
        )

    app, *_ = both
    assert (steps := await run(app.server.http)) == await run(real[1])
    assert (steps[0][1], app.metric("completions_total", outcome="tool")) == (["Sunny"], 1)


@pytest.fixture(scope="module")
def ai_sdk(tmp_path_factory):
    folder = shutil.copytree(Path(__file__).parent / "ai-sdk", tmp_path_factory.mktemp("js") / "a")
    subprocess.run(["npm", "install", "--no-audit", "--no-fund"], cwd=folder, check=True)
    return folder
