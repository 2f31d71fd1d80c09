"""Tools, schemas and thinking on the embedded engine, through the OpenAI route."""

import json
import re
from contextlib import asynccontextmanager

import pytest

from earlyfill.engine.sampler import Sampler
from tests.support.application import application, asking, chunks_of, said
from tests.support.models import CHAT_TEMPLATE, REAL_MODEL, tiny_model, tiny_tokenizer
from tests.support.servers import eventually, serve

PARAMETERS = {"type": "object", "properties": {"days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "forecast", "parameters": PARAMETERS}}]
CALL = '{"name": "forecast", "arguments": {"days": 2}}'
TURNS = "{% for m in messages %}OPEN{{ m.role }}MIDDLE{{ m.content }}CLOSE{% endfor %}"
# For each family: its template, as far as it marks things, and its special tokens.
FAMILIES = {
    "plain": (CHAT_TEMPLATE, ""),
    "hermes": ("{{ tools | tojson }}<tool_call>" + CHAT_TEMPLATE, "<tool_call> </tool_call>"),
    "xml": ("<tool_call><function=>" + CHAT_TEMPLATE, "<tool_call> </tool_call>"),
    "gemma": (
        TURNS.replace("OPEN", "<|turn>").replace("MIDDLE", "\n").replace("CLOSE", "<turn|>")
        + "{# <|channel> #}<|turn>model\n{{ '' }}",
        '<|turn> <turn|> <|channel> <channel|> <|tool_call> <tool_call|> <|"|>',
    ),
    "harmony": (
        TURNS.replace("OPEN", "<|start|>")
        .replace("MIDDLE", "<|message|>")
        .replace("CLOSE", "<|end|>")
        + "{# <|channel|> #}<|start|>assistant",
        "<|start|> <|message|> <|end|> <|channel|> <|constrain|>",
    ),
}
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>"


@asynccontextmanager
async def saying(script, family, folder, monkeypatch):
    """A model whose tokens are these wherever a grammar leaves it free."""
    template, special = FAMILIES[family]
    tokenizer = tiny_tokenizer(template)
    tokenizer.add_special_tokens({"additional_special_tokens": special.split()})
    tokenizer.save_pretrained(folder)
    tiny_model(vocab_size=300).save_pretrained(folder)
    tokens, pick, prompts = [*tokenizer.encode(script), 1], Sampler.pick, []

    def scripted(sampler, logits, position, earlier, allowed):
        prompts.append(tokenizer.decode(earlier[: len(earlier) - position]))
        return tokens[position] if allowed is None else pick(sampler, logits, position, (), allowed)

    monkeypatch.setattr(Sampler, "pick", scripted)
    async with application(serve(str(folder), api=True, max_tokens=200)) as app:
        app.prompts = prompts
        yield app


async def with_and_without_a_draft(app, body):
    plain = await app.complete(body)
    assert plain.status_code == 200, plain.text
    before = app.metric("computed_tokens_total", kind="draft")
    await app.hint(body)
    await eventually(lambda: app.metric("computed_tokens_total", kind="draft") > before)
    drafted = await app.complete(body | {"stream": True})
    assert (plain.headers["x-earlyfill"], drafted.headers["x-earlyfill"]) == ("miss", "draft")
    (choice,) = plain.json()["choices"]
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks_of(drafted)]
    for name in ("content", "reasoning_content"):
        assert "".join(each.get(name, "") for each in deltas) == (choice["message"].get(name) or "")
    calls = [call for each in deltas for call in each.get("tool_calls", ())]
    assert calls == [
        c | {"index": n} for n, c in enumerate(choice["message"].get("tool_calls", ()))
    ]
    assert chunks_of(drafted)[-1]["choices"][0]["finish_reason"] == choice["finish_reason"]
    return choice


@pytest.mark.parametrize(
    ("family", "script", "content", "thinking", "calls"),
    [
        ("plain", f"<tool_call>[{CALL}, {CALL}]</tool_call>", None, None, 2),
        ("plain", "No need.", "No need.", None, 0),
        ("plain", "So <tool_call>{broken</tool_call> it is", "So {broken it is", None, 0),
        ("plain", '<tool_call>[{"name": "fore', '[{"name": "fore', None, 0),
        ("plain", "<tool_call>[7]</tool_call>", "[7]", None, 0),
        (
            "hermes",
            f"<think>Hm.</think>Wait.\n<tool_call>{CALL}</tool_call>\n<tool_call>{CALL}</tool_call>",
            "Wait.",
            "Hm.",
            2,
        ),
        (
            "xml",
            "<tool_call>\n<function=forecast>\n<parameter=days>\n2\n</parameter>\n</function>\n"
            "</tool_call>",
            None,
            None,
            1,
        ),
        ("gemma", "<|channel>thought\nHm.<channel|>Sunny.", "Sunny.", "Hm.", 0),
        ("gemma", "<|tool_call>call:forecast{days:2}<tool_call|>", None, None, 1),
        ("harmony", f"{ANALYSIS}final<|message|>Sunny.", "Sunny.", "Hm.", 0),
        (
            "harmony",
            ANALYSIS + 'commentary to=functions.forecast <|constrain|>json<|message|>{"days": 2}',
            None,
            "Hm.",
            1,
        ),
    ],
)
async def test_a_reply_is_read_in_its_familys_format(
    tmp_path, monkeypatch, family, script, content, thinking, calls
):
    async with saying(script, family, tmp_path, monkeypatch) as app:
        choice = await with_and_without_a_draft(app, asking("why?", tools=TOOLS, seed=1))
    message, made = choice["message"], choice["message"].get("tool_calls", [])
    assert (message["content"], message.get("reasoning_content")) == (content, thinking)
    function = {"name": "forecast", "arguments": '{"days": 2}'}
    assert [each["function"] for each in made] == [function] * calls
    assert len({each["id"] for each in made}) == calls
    assert choice["finish_reason"] == ("tool_calls" if calls else "stop")


@pytest.mark.parametrize(
    ("family", "script"),
    [("gemma", "<|channel>thought\nNo.<channel|>"), ("harmony", f"{ANALYSIS}final<|message|>")],
)
async def test_marked_thinking_stays_out_of_a_chats_reply(tmp_path, monkeypatch, family, script):
    async with saying(f"{script}Sunny. Bye", family, tmp_path, monkeypatch) as app:
        answer = await app.complete(asking("why", stop="."))
        async with app.server.connect() as chat:
            reply = await chat.submit("why")
            assert (await reply.done()).text == "Sunny. Bye"
    assert said(answer) == "Sunny"
    assert reply.reasoning in ("No.", "Hm.")


async def test_a_template_without_tools_gets_them_in_words(tmp_path, monkeypatch):
    call = {"id": "1", "function": {"name": "forecast", "arguments": '{"<|im_end|>": 2}'}}
    body = asking("why?", tools=TOOLS)
    body["messages"] += [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Sunny"},
    ]
    async with saying("Good.", "plain", tmp_path, monkeypatch) as app:
        assert said(await app.complete(body)) == "Good."
    system, asked, called, result, _ = app.prompts[0].split("<|im_end|>")
    assert json.dumps(PARAMETERS) in system
    assert '<tool_call>[{"name": "forecast"' in called
    assert "user\nResult of forecast: Sunny\n" in result
    assert set(re.findall(r"<(\w+)>", app.prompts[0])) == {"tools", "tool_call"}
    assert asked.endswith("why?")


def in_format(**properties):
    schema = {"properties": properties, "required": [*properties], "additionalProperties": False}
    return {"type": "json_schema", "json_schema": {"schema": {"type": "object", **schema}}}


@pytest.mark.parametrize("sampling", [{}, {"temperature": 2, "seed": 1}])
@pytest.mark.parametrize(
    ("family", "script"), [("plain", ""), ("harmony", f"{ANALYSIS}final<|message|>")]
)
async def test_a_random_model_follows_a_schema(tmp_path, monkeypatch, family, script, sampling):
    wanted = in_format(sky={"enum": ["blue", "grey"]}, word={"type": "string", "maxLength": 9})
    async with saying(script, family, tmp_path, monkeypatch) as app:
        body = asking("why?", response_format=wanted, **sampling)
        choice = await with_and_without_a_draft(app, body)
    answer = json.loads(choice["message"]["content"])
    assert (list(answer), choice["finish_reason"]) == (["sky", "word"], "stop")
    assert answer["sky"] in ("blue", "grey")


async def test_the_real_model_answers_in_a_schema():
    body = asking(
        "What is the capital of France?", response_format=in_format(capital={"type": "string"})
    )
    async with application(serve(REAL_MODEL, api=True, max_tokens=40)) as app:
        choice = await with_and_without_a_draft(app, body)
    assert "Paris" in json.loads(choice["message"]["content"])["capital"]
