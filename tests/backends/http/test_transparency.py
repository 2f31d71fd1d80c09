"""The official `openai` package gets the same from a real engine through earlyfill as directly."""

import asyncio
from contextlib import AsyncExitStack

import httpx
import openai
import pytest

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
    await app.hint(CASES[case] | {"model": "smol:tools"})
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
