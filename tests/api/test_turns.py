"""Conversations over a real socket, on a tiny model."""

import asyncio
import random

import pytest

from earlyfill import EarlyfillError, Options
from earlyfill.protocol import MODES
from tests.support.servers import ask, eventually, serve
from tests.support.typing import random_typing


@pytest.mark.parametrize("seed", range(4))
async def test_several_typists_get_the_replies_of_generate(server, reference, seed):
    async def converse(rng):
        said = []
        async with server.connect() as chat:
            for _ in range(3):
                for text in random_typing(rng):
                    await chat.input(text[:1000])
                    await asyncio.sleep(rng.choice([0, 0.02, 0.12]))
                said += [text[:1000], (await ask(chat, text[:1000])).text]
        return said

    for said in await asyncio.gather(*(converse(random.Random(f"{seed} {i}")) for i in range(4))):
        for turn in (1, 3, 5):
            assert said[turn] == reference.reply(*said[:turn], max_tokens=12)


async def test_a_seed_fixes_the_reply_in_every_mode_and_no_seed_does_not(server):
    async def replies(mode, seed):
        options = Options(temperature=1.5, top_p=0.95, seed=seed)
        async with server.connect(mode=mode, options=options) as chat:
            await chat.input("why?")
            await asyncio.sleep(0.05)
            first = await ask(chat, "why?", id="1")
            return first.text, (await ask(chat, "why?", replaces="1")).text

    seeded = {await replies(mode, -7) for mode in MODES}
    assert len(seeded) == 1
    ((first, retry),) = seeded
    assert first == retry != (await replies("off", 8))[0]
    assert len({*await replies("off", None), *await replies("off", None)}) > 2


async def test_off_computes_nothing_early_but_keeps_the_history_cached(server, reference):
    async with server.raw(mode="off") as wire:
        await wire.send("input", text="what is the universe")
        await asyncio.sleep(0.05)
        first = await wire.turn("1", "what is the universe")
        second = await wire.turn("2", "why")
    prompt = reference.prompt("what is the universe")
    assert first["stats"]["speculative_tokens"] == 0
    assert first["stats"]["prompt_tokens"] == len(prompt) <= second["stats"]["reused_tokens"]
    assert first["stats"]["output_tokens"] == len(reference.continuation(prompt, 12))
    times = [first["stats"][name] for name in ("queue_ms", "prefill_ms", "first_token_ms")]
    assert min(times) > 0
    assert times[0] + times[1] <= times[2]


async def test_conversations_share_nothing_but_the_system_prompt(server):
    async with server.connect() as one, server.connect() as other:
        reused = [
            (await ask(chat, "what is the universe")).stats.reused_tokens for chat in (one, other)
        ]
    assert reused[0] == reused[1]


async def test_a_client_gets_no_more_than_the_server_allows(tiny, reference):
    async with (
        serve(tiny, mode="off", max_tokens=3, system="why") as server,
        server.connect(mode="draft", options=Options(max_tokens=50)) as chat,
    ):
        done = await ask(chat, "what")
        assert chat.ready.mode == "off"
    assert (done.text, done.reason) == (
        reference.reply("what", max_tokens=3, system="why"),
        "length",
    )


async def test_a_stop_string_ends_the_reply_before_it(server, reference):
    whole = reference.reply("what is", max_tokens=12)
    async with server.raw(options={"stop": [whole[5:8]]}) as wire:
        done = await wire.turn("1", "what is")
    assert (done["text"], done["reason"]) == (whole[: whole.index(whole[5:8])], "stop")


async def test_replaces_drops_that_turn_and_the_later_ones(server, reference):
    async with server.connect() as chat:
        first = await ask(chat, "what", id="a")
        await ask(chat, "why", id="b")
        await ask(chat, "is", id="c")
        await chat.input("the universe is.", replaces="b")
        await eventually(lambda: chat.status.prefilled_tokens)
        edited = await ask(chat, "the universe is.", id="d", replaces="b")
    assert edited.text == reference.reply("what", first.text, "the universe is.", max_tokens=12)
    async with server.connect(session=chat.ready.session) as again:
        assert [turn.id for turn in again.ready.history] == ["a", "d"]


async def test_an_abandoned_or_failed_edit_loses_no_turn(tiny, reference):
    async with serve(tiny, max_tokens=4, context_tokens=200) as server, server.connect() as chat:
        first = await ask(chat, "what", id="a")
        await chat.input("the universe.", replaces="a")
        await eventually(lambda: chat.status.prefilled_tokens)
        with pytest.raises(EarlyfillError, match="context holds 200"):
            await ask(chat, "why " * 300, replaces="a")
        second = await ask(chat, "why")
    assert second.text == reference.reply("what", first.text, "why", max_tokens=4)


async def test_a_reply_ends_where_the_context_does(tiny, reference):
    room = len(reference.prompt("what")) + 2
    async with serve(tiny, context_tokens=room) as server, server.connect() as chat:
        done = await ask(chat, "what")
    assert (done.reason, done.stats.output_tokens) == ("length", 2)


async def test_cancel_keeps_what_was_written(server, gate, reference):
    async with server.raw() as wire:
        await wire.send("submit", id="1", text="what is")
        gate.allow(4)
        first = await wire.receive()
        await wire.send("cancel", id="1")
        await wire.send("submit", id="2", text="too soon")
        *early, busy = await wire.until("error")
        assert (busy["code"], busy["id"]) == ("busy", "2")
        await asyncio.sleep(0.05)
        gate.allow()
        *late, done = await wire.until("done")
        assert done["reason"] == "cancelled"
        assert done["text"] == "".join(delta["text"] for delta in [first, *early, *late])
        await wire.send("cancel", id="1")  # late, and harmless
        after = await wire.turn("2", "why")
    assert after["text"] == reference.reply("what is", done["text"], "why", max_tokens=12)


async def test_text_typed_during_a_reply_is_prefilled_after_it(server, gate):
    async with server.connect(mode="prefill") as chat:
        reply = await chat.submit("what is")
        await chat.input("the universe.")
        await asyncio.sleep(0.05)
        gate.allow()
        await reply.done()
        await eventually(lambda: chat.status.prefilled_tokens)
        assert (await ask(chat, "the universe.")).stats.speculative_tokens > 0


async def test_delete_erases_even_a_running_reply(server, gate, reference):
    async with server.connect() as chat:
        old = chat.ready.session
        reply = await chat.submit("what is")
        await chat.delete()
        gate.allow()
        with pytest.raises(EarlyfillError, match="deleted"):
            await reply.done()
        assert (await ask(chat, "why")).text == reference.reply("why", max_tokens=12)
        second = chat.ready.session
        await chat.delete()
    for session in (old, second):
        async with server.connect(session=session) as again:
            assert again.ready.session != session
            assert again.ready.history == []


async def test_after_a_full_sentence_prefill_leaves_one_token_to_the_submit(server, reference):
    async with server.connect(mode="prefill") as chat:
        await chat.input("why?")
        await eventually(lambda: chat.status.prefilled_tokens > 5)
        done = await ask(chat, "why?")
    assert done.stats.prompt_tokens - done.stats.reused_tokens == 1
    assert done.text == reference.reply("why?", max_tokens=12)


@pytest.mark.parametrize("ending", ["cancelled", "overloaded"])
async def test_a_retry_that_is_discarded_or_shut_down_replaces_nothing(server, puppet, ending):
    async with server.raw() as wire:
        puppet.say("Because")
        await wire.turn("1", "why")
        await wire.send("submit", id="2", text="why", replaces="1")
        puppet.say("Be", end=False)
        await wire.until("delta")
        if ending == "cancelled":
            await wire.send("cancel", id="2", discard=True)
        else:
            await server.registry.drain(0)
        error = await wire.receive()
    assert (error["code"], error["id"]) == (ending, "2")
    async with server.raw(session=wire.ready["session"]) as wire:
        assert [turn["reply"] for turn in wire.ready["history"]] == ["Because"]
