"""Prefixes, reasoning, long conversations and awkward templates."""

from datetime import datetime
from unittest.mock import Mock

import pytest

from earlyfill import Options
from earlyfill.protocol import MODES
from tests.support.models import CHAT_TEMPLATE, Reference, save_tiny_model
from tests.support.servers import ask, eventually, serve


async def type_and_ask(chat, text, **arguments):
    await chat.input(text + " university?")
    await chat.input(text)
    if chat.ready.mode != "off":
        await eventually(lambda: chat.status.prefilled_chars == len(text))
    if chat.ready.mode == "draft":
        await eventually(lambda: chat.status.drafted_tokens)
    return await ask(chat, text, **arguments)


@pytest.mark.parametrize("mode", MODES)
async def test_a_prefix_gives_the_reply_of_transformers(tiny, reference, mode):
    async with (
        serve(tiny, reply_prefix='{"the', max_tokens=8, draft_budget=5) as server,
        server.connect(mode=mode) as chat,
    ):
        first = await type_and_ask(chat, "what?")
        second = await type_and_ask(chat, "why?")
    assert first.text == reference.reply("what?", prefix='{"the', max_tokens=8)
    assert second.text == reference.reply("what?", first.text, "why?", prefix='{"the', max_tokens=8)
    assert (first.stats.drafted_tokens > 0) == (mode == "draft")


async def test_a_clients_prefix_is_drafted_for_once_it_is_known(tiny, reference):
    async with (
        serve(tiny, allow_client_prefix=True, max_tokens=8) as server,
        server.connect() as chat,
    ):
        first = await type_and_ask(chat, "what?", reply_prefix="is")
        second = await type_and_ask(chat, "why?", reply_prefix="is")
    assert first.text == reference.reply("what?", prefix="is", max_tokens=8)
    assert (first.stats.adoption != "whole", second.stats.adoption) == (True, "whole")


@pytest.mark.parametrize(
    ("prefix", "pieces", "reply"),
    [
        ("It is ", [" blue"], "It is blue"),
        ("It is ", ["blue", " now"], "It is blue now"),
        ("{\n ", ["\n", "  1"], "{\n  1"),
        ("So", [], "So"),
    ],
)
async def test_a_prefixs_trailing_space_is_written_once(tiny, puppet, prefix, pieces, reply):
    async with serve(tiny, reply_prefix=prefix) as server, server.raw() as wire:
        puppet.say(*pieces)
        assert (await wire.turn("1", "why"))["text"] == reply


async def test_the_model_never_sees_a_prefixs_trailing_space(tiny, reference):
    async with (
        serve(tiny, reply_prefix="what is ", max_tokens=8) as server,
        server.connect() as chat,
    ):
        done = await ask(chat, "why")
    assert done.stats.prompt_tokens == len(reference.prompt("why", prefix="what is"))


async def test_reasoning_is_sent_apart_replayed_and_left_out_of_later_prompts(server, puppet):
    async with server.connect() as chat:
        puppet.say("<think>", "Hmm</th", "ink>\n\nBecause")
        for _ in range(2):
            reply = await chat.submit("why", id="1")
            assert ((await reply.done()).text, reply.reasoning) == ("Because", "Hmm")
        puppet.say("So")
        await ask(chat, "and")
    assert puppet.asked[-1] == ["why", "Because", "and"]


async def test_a_template_that_opens_the_thinking_has_it_drafted(tmp_path):
    template = CHAT_TEMPLATE.replace("assistant\n{% endif", "assistant\n<think>\n{% endif")
    folder = save_tiny_model(tmp_path, template=template)
    async with serve(folder, max_tokens=8) as server, server.connect() as chat:
        await chat.input("why?")
        await eventually(lambda: chat.status.drafted_tokens)
        reply = await chat.submit("why?")
        done = await reply.done()
    assert (done.text, done.stats.adoption) == ("", "whole")
    assert reply.reasoning == Reference(folder).reply("why?", max_tokens=8).lstrip()


@pytest.mark.parametrize("mode", ["off", "draft"])
async def test_old_turns_leave_in_large_steps(tiny, reference, mode):
    texts, dropped = [], []
    async with serve(
        tiny, context_tokens=400, max_tokens=6, system="be the user", draft_budget=5
    ) as server:
        async with server.connect(mode=mode) as chat:
            for number in range(20):
                texts.append(f"what is {number}?")
                done = await type_and_ask(chat, texts[-1])
                dropped.append(done.stats.dropped_turns)
                assert done.text == reference.reply(
                    *texts[2 * dropped[-1] :], system="be the user", max_tokens=6
                )
                texts.append(done.text)
            first = (await ask(chat, "what is 0?", id="again", replaces=done.id)).stats
        async with server.connect(session=chat.ready.session) as again:
            assert len(again.ready.history) == 20
    assert dropped == sorted(dropped)
    assert 2 < len(set(dropped)) < 6
    assert first.dropped_turns >= dropped[-2]


TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\nCONTENT<|im_end|>\n{% endfor %}<|im_start|>assistant\n"  # noqa: E501
PLAIN = TURNS.replace("CONTENT", "{{ m.content }}")


@pytest.mark.parametrize(
    "template",
    [
        TURNS.replace("CONTENT", "{{ m.content | trim }}"),
        TURNS.replace("CONTENT", "{{ m.content if loop.revindex < 3 else m.content[-4:] }}"),
        "Today is {{ strftime_now('%Y') }}\n" + PLAIN,
    ],
    ids=["trims", "drops parts of older turns", "inserts the date"],
)
async def test_templates_whose_start_is_not_stable(tmp_path, template):
    folder = save_tiny_model(tmp_path, template=template)
    reference, texts = Reference(folder), []
    async with serve(folder, max_tokens=6, draft_budget=5) as server, server.connect() as chat:
        for text in (" what is?", "why is the universe?", "the user?"):
            texts += [text, (await type_and_ask(chat, text)).text]
            assert texts[-1] == reference.reply(*texts[:-1], max_tokens=6)


@pytest.mark.parametrize(
    "template",
    [
        "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + PLAIN,
        PLAIN.replace("in messages", "in messages if m.role != 'system'"),
    ],
    ids=["refuses it", "drops it"],
)
async def test_without_a_system_role_the_prompt_leads_the_first_message(tmp_path, template):
    folder = save_tiny_model(tmp_path, template=template)
    async with (
        serve(folder, system="be the user", max_tokens=6) as server,
        server.connect() as chat,
    ):
        done = await type_and_ask(chat, "why?")
    assert done.text == Reference(folder).reply("be the user\n\nwhy?", max_tokens=6)


async def test_a_model_without_a_template_takes_one_from_a_file(tmp_path, reference):
    folder, file = save_tiny_model(tmp_path, template=None), tmp_path / "mine.txt"
    file.write_bytes(b"\xef\xbb\xbf" + CHAT_TEMPLATE.replace("\n", "\r\n").encode())
    async with (
        serve(folder, chat_template=str(file), max_tokens=6) as server,
        server.connect() as chat,
    ):
        assert (await ask(chat, "why")).text == reference.reply("why", max_tokens=6)


async def test_the_shared_system_prompt_follows_the_date(tmp_path, monkeypatch):
    today = Mock(now=lambda: datetime(2030, 1, 1))
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", today)
    folder = save_tiny_model(tmp_path, template="{{ strftime_now('%d') }}" + CHAT_TEMPLATE)
    system = "the university " * 40

    async def computed(chat, *history):
        done = await ask(chat, "why")
        assert done.text == Reference(folder).reply(*history, "why", system=system, max_tokens=4)
        return done.stats.prompt_tokens - done.stats.reused_tokens, done.text

    async with (
        serve(folder, system=system, max_tokens=4, mode="off") as server,
        server.connect() as idle,
        server.connect() as earlier,
    ):
        memory = server.services.backend.model.engine.memory
        (usual, reply), prefix = await computed(earlier), memory.system_prefix
        today.now = lambda: datetime(2030, 1, 2)
        await eventually(lambda: memory.system_prefix != prefix)
        async with server.connect() as new:
            assert (await computed(new))[0] == (await computed(idle))[0] == usual
        assert (await computed(earlier, "why", reply))[0] < 3 * usual < len(prefix)


async def test_a_stop_string_in_the_thinking_does_not_end_the_turn(tmp_path):
    template = CHAT_TEMPLATE.replace("assistant\n{% endif", "assistant\n<think>\n{% endif")
    folder = save_tiny_model(tmp_path, template=template)
    thinking = Reference(folder).reply("why?", max_tokens=8).lstrip()
    async with (
        serve(folder, max_tokens=8) as server,
        server.connect(options=Options(stop=[thinking[1]])) as chat,
    ):
        reply = await chat.submit("why?")
        assert ((await reply.done()).reason, reply.reasoning) == ("length", thinking)
