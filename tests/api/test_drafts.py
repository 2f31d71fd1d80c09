"""Drafts over a real socket, on a tiny model."""

import asyncio
import json
import random
from collections import Counter

import pytest
import torch

from earlyfill import Options
from earlyfill.engine.runners.kernel_runner import KernelRunner
from earlyfill.speculation.drafts import Drafts
from tests.support.models import CHAT_TEMPLATE, Reference, save_tiny_model
from tests.support.servers import ask, eventually, serve


async def drafted(chat, text, tokens=1, **arguments):
    await chat.input(text, **arguments)
    await eventually(lambda: chat.status.drafted_tokens >= tokens)


async def test_a_draft_is_sent_while_the_engine_is_still_busy(server, gate, reference):
    async with server.connect() as chat:
        gate.allow(6)
        await drafted(chat, "what is?", tokens=6)
        reply = await chat.submit("what is?")
        first = await anext(aiter(reply))  # the engine is stuck in its seventh pass
        gate.allow()
        done = await reply.done()
    assert done.text.startswith(first)
    assert done.text == reference.reply("what is?", max_tokens=12)


async def test_a_draft_for_other_text_is_never_shown(server, reference):
    async with server.raw() as wire:
        await wire.send("input", text="2+2?")
        status = {}
        while status.get("drafted_tokens") != 12:
            status = json.loads(await wire.socket.recv())
            assert status.pop("type") == "status"
            assert all(type(count) is int for count in status.values())
        done = await wire.turn("1", "2+20?")  # which checks that the deltas are this text
    assert done["text"] == reference.reply("2+20?", max_tokens=12)
    assert done["text"] != reference.reply("2+2?", max_tokens=12)


async def test_a_draft_for_the_same_text_after_another_history_is_not_adopted(server, reference):
    async with server.connect() as chat:
        await ask(chat, "what", id="a")
        await drafted(chat, "why?")
        done = await ask(chat, "why?", replaces="a")
    assert done.stats.adoption != "whole"
    assert done.text == reference.reply("why?", max_tokens=12)


async def test_a_draft_is_found_again_after_a_detour(server, reference):
    async with server.connect() as chat:
        await drafted(chat, "what is?", tokens=12)
        await chat.input("the universe?")
        await eventually(lambda: chat.status.rolled_back_tokens > 12)
        done = await ask(chat, "what is?")
        after = await ask(chat, "why")
    assert done.stats.adoption == "whole"
    assert done.stats.reused_tokens == done.stats.prompt_tokens  # it had finished
    assert after.text == reference.reply("what is?", done.text, "why", max_tokens=12)


async def test_a_match_is_of_prompts_and_not_of_typed_text(tmp_path):
    trimming = CHAT_TEMPLATE.replace("m.content", "m.content | trim")
    folder = save_tiny_model(tmp_path, template=trimming)
    async with serve(folder, max_tokens=8) as server, server.connect() as chat:
        await drafted(chat, "why?")
        done = await ask(chat, " why?\n")
    assert (done.stats.adoption, done.text) == (
        "whole",
        Reference(folder).reply("why?", max_tokens=8),
    )


async def test_a_draft_ends_at_a_stop_string(server, reference):
    whole = reference.reply("what is?", max_tokens=12)
    async with server.connect(options=Options(stop=[whole[4:6]])) as chat:
        await drafted(chat, "what is?", tokens=2)
        done = await ask(chat, "what is?")
    assert (done.text, done.reason) == (whole[: whole.index(whole[4:6])], "stop")


async def test_a_failed_draft_is_not_the_users_problem(server, reference, monkeypatch, caplog):
    async with server.connect() as chat:
        with monkeypatch.context() as patch:
            patch.setattr(KernelRunner, "run", lambda *_: 1 / 0)
            await chat.input("my secret?")
            await eventually(lambda: "pass failed" in caplog.text)
        assert (await ask(chat, "my secret?")).text == reference.reply("my secret?", max_tokens=12)
    assert "secret" not in caplog.text


async def test_mode_prefill_never_drafts(server, monkeypatch):
    calls = []
    monkeypatch.setattr(Drafts, "extend", lambda *_, **__: calls.append(1))
    async with server.connect(mode="prefill") as chat:
        await chat.input("what is?")
        await eventually(lambda: chat.status.prefilled_tokens)
        assert (await ask(chat, "what is?")).stats.adoption == "none"
    assert not calls


@pytest.mark.parametrize("typed", ["what is?", "whats is?"], ids=["adopted", "stale"])
async def test_unseeded_drafts_do_not_bend_the_distribution(server, reference, monkeypatch, typed):
    """A chi-squared test of two-token replies against the model's own probabilities."""
    monkeypatch.setattr("secrets.randbits", random.Random(0).getrandbits)
    samples, counts, adoptions = 600, Counter(), Counter()
    for _ in range(samples):
        async with server.connect(options=Options(temperature=0.9, max_tokens=2)) as chat:
            await drafted(chat, typed)
            done = await ask(chat, "what is?")
        counts[done.text] += 1
        adoptions[done.stats.adoption] += 1

    expected = await asyncio.to_thread(two_token_chances, reference, "what is?", 0.9)
    cells = [(counts[text], p * samples) for text, p in expected.items() if p * samples >= 5]
    cells.append((samples - sum(n for n, _ in cells), samples - sum(e for _, e in cells)))
    statistic = sum((n - e) ** 2 / e for n, e in cells)
    p_value = torch.special.gammaincc(
        torch.tensor((len(cells) - 1) / 2), torch.tensor(statistic / 2)
    )
    assert len(cells) >= 8
    assert p_value > 0.001
    assert adoptions["whole" if typed == "what is?" else "part"] >= samples / 10


@torch.no_grad()
def two_token_chances(reference, text, temperature):
    prompt, chances = reference.prompt(text), Counter()
    logits = reference.model(torch.tensor([[*prompt, token] for token in range(290)])).logits
    first, second = (
        (logits[0, -2] / temperature).softmax(-1),
        (logits[:, -1] / temperature).softmax(-1),
    )
    for a, row in enumerate((first[:, None] * second).tolist()):
        for b, chance in enumerate(row):
            tokens = [] if a == 1 else [a, b]
            chances[reference.tokenizer.decode(tokens, skip_special_tokens=True)] += chance
    return chances
