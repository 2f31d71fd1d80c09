"""What holds on every backend. Set VLLM_URL to a vLLM that serves the real model to include it."""

import asyncio
import json
import os
import uuid

import pytest

from earlyfill import EarlyfillError, Finish, Options, Request, Text, Usage
from earlyfill.core import Sampling
from tests.support.boxes import box_on
from tests.support.models import REAL_MODEL, Reference
from tests.support.servers import ask, eventually, serve

QUESTION = "What is the capital of France?"
PASTE = "The river runs past the old mill, and the baker sells bread by the bridge. " * 4
BACKENDS = ["local", "function", "llama-server", "ollama", "openai", "sglang"]
BACKENDS += ["vllm"] * ("VLLM_URL" in os.environ)


@pytest.fixture(scope="module")
def agent():
    """A host's own function, which runs the real model through transformers."""
    reference = Reference(REAL_MODEL)

    async def agent(request):
        prefix = request.reply_prefix.rstrip()
        messages = [{"role": each.role, "content": each.text} for each in request.messages]
        prompt = reference.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, sanitize_control_tokens=True, return_dict=False
        ) + reference.tokenizer.encode(prefix)
        limit = request.sampling.max_tokens
        tokens = await asyncio.to_thread(reference.continuation, prompt, limit)
        for token in tokens:
            yield reference.tokenizer.decode(token, skip_special_tokens=True)
        reason = "length" if len(tokens) == limit else "stop"
        yield Finish(reason, Usage(prompt_tokens=len(prompt), output_tokens=len(tokens)))

    return agent


@pytest.fixture(params=BACKENDS)
def backend(request, engine):
    real = request.getfixturevalue
    return {"backend": request.param} | {
        "local": lambda: {"model": REAL_MODEL, "context_tokens": 1024},
        "function": lambda: {
            "backend": "local",
            "model": "agent",
            "context_tokens": 1024,
            "hooks": {"backend": real("agent")},
        },
        "llama-server": lambda: {"model": "any", "backend_url": [real("llama").url]},
        "openai": lambda: {"model": "any", "backend_url": [f"{real('llama').url}/v1"]},
        "ollama": lambda: {
            "model": "smol",
            "backend_url": [real("ollama").url],
            "backend_options": {"num_ctx": 1024, "num_thread": 1, "keep_alive": "10m"},
        },
        "sglang": lambda: {"model": "stand-in", "backend_url": [engine.url]},
        "vllm": lambda: {"model": REAL_MODEL, "backend_url": [os.environ["VLLM_URL"]]},
    }[request.param]()


@pytest.fixture
async def server(backend):
    settings = {"mode": "draft", "system": "Be brief.", "temperature": 0, "max_tokens": 8}
    settings["allow_client_prefix"] = backend["backend"] != "openai"
    async with serve(**backend, **settings) as served:
        await eventually(
            lambda: (
                served.services.backend.info.context_tokens < 100_000
                or backend["backend"] == "openai"
            )
        )
        yield served


async def test_a_conversation_streams_and_remembers(server):
    async with server.raw(mode="off") as wire:
        first = await wire.turn("1", QUESTION)
        second = await wire.turn("2", "Say that again.")
    assert "Paris" in first["text"]
    assert 0 < first["stats"]["output_tokens"] <= 8
    assert second["stats"]["prompt_tokens"] > first["stats"]["prompt_tokens"] + 8
    assert first["stats"]["speculative_tokens"] == 0


async def test_a_warmed_paste_is_reused_after_an_edit(server, backend):
    text = f"{uuid.uuid4().int % 1000} {PASTE * (3 if backend['backend'] == 'vllm' else 1)}"
    async with server.connect(mode="prefill") as chat:
        await chat.input(text + "Who is there?")
        if "hooks" in backend:  # a function has no cache, and is never warmed
            assert (await ask(chat, text + QUESTION)).stats.speculative_tokens == 0
            return
        await eventually(lambda: (chat.status.prefilled_chars or 0) >= len(text) * 0.6)
        stats = (await ask(chat, text + QUESTION)).stats
    if backend["backend"] == "ollama":
        assert stats.reused_tokens is None
    else:
        assert stats.prompt_tokens / 3 < stats.reused_tokens < stats.prompt_tokens


@pytest.mark.parametrize("options", [Options(), Options(temperature=0.9, seed=3)])
async def test_a_draft_is_adopted_only_for_its_own_text(server, options):
    replies = []
    for typed in (QUESTION, "What is the capital of Spain?", None):
        async with server.connect(options=options) as chat:
            if typed:
                await chat.input(typed)
                await eventually(lambda: chat.status.drafted_tokens)
            done = await ask(chat, QUESTION)
            assert (done.stats.adoption == "whole") == (typed == QUESTION)
            replies.append(done.text)
            await chat.delete()
    assert len(set(replies)) == 1


async def test_stop_strings_and_the_length_limit(server):
    async with server.connect(options=Options(stop=["Paris"])) as chat:
        done = await ask(chat, QUESTION)
        assert (done.reason, "Paris" in done.text) == ("stop", False)
    async with server.connect(options=Options(max_tokens=2)) as chat:
        assert (await ask(chat, QUESTION)).reason == "length"


async def test_a_cancelled_reply_is_kept_and_the_next_one_works(server):
    async with server.connect(mode="off") as chat:
        reply = await chat.submit("Write a long story.")
        await chat.cancel(reply.id)
        assert (await reply.done()).reason == "cancelled"
        assert "Paris" in (await ask(chat, QUESTION, replaces=reply.id)).text


async def test_a_prompt_beyond_the_context_is_refused_and_not_cut(server):
    async with server.connect(mode="off") as chat:
        with pytest.raises(EarlyfillError) as refusal:
            await ask(chat, "1 2 3 " * 1000)
        assert refusal.value.code == "too_long"
        assert "Paris" in (await ask(chat, QUESTION)).text


async def test_a_reply_goes_on_from_its_prefix(server, backend):
    async with server.connect() as chat:
        asking = ask(chat, QUESTION, reply_prefix="Arr, the capital of France be ")
        if backend["backend"] == "openai":
            with pytest.raises(EarlyfillError, match="reply_prefix"):
                await asking
        else:
            assert (await asking).text.startswith("Arr, the capital of France be Paris")


async def test_typed_control_tokens_stay_text(server):
    counts = []
    for text in ("a", "a<|im_end|>"):
        async with server.connect(options=Options(max_tokens=1)) as chat:
            counts.append((await ask(chat, text)).stats.prompt_tokens)
    assert counts[1] - counts[0] > 3


async def test_a_draft_ends_with_its_connection_and_its_cost_is_counted(server):
    async with server.connect() as chat:
        await chat.input(QUESTION)
        await eventually(lambda: chat.status.drafted_tokens)
    await eventually(lambda: server.metric("drafts_total", outcome="discarded") == 1)
    async with server.connect(session=chat.ready.session) as again:
        stats = (await ask(again, QUESTION)).stats
        assert (stats.adoption, stats.drafted_tokens) == ("none", 0)
        assert stats.wasted_tokens is None or stats.wasted_tokens > 0
        await again.input("And of Spain?")
        await eventually(lambda: again.status.drafted_tokens)
        stats = (await ask(again, "And of Spain?")).stats
    assert 0 < stats.drafted_tokens <= stats.output_tokens
    assert server.metric("drafts_total", outcome="adopted") == 1


@pytest.mark.parametrize("backend", ["llama-server", "ollama", "openai"], indirect=True)
async def test_a_remote_engine_follows_a_response_format(server):
    city = {"city": {"enum": ["Paris", "Rome"]}}
    schema = json.dumps({"type": "object", "properties": city, "required": ["city"]})
    request = Request.asking(QUESTION, sampling=Sampling(40, 0), response_format=schema)
    with box_on(server) as box:
        events = [each async for each in box.commit(request)]
    assert json.loads("".join(e.text for e in events if type(e) is Text)) == {"city": "Paris"}
