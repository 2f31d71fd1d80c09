"""--send-drafts, as the Python client and raw frames see it."""

import asyncio
import itertools
import json

import pytest

from earlyfill import EarlyfillError, Reasoning, Settings, SetupError, create_app
from earlyfill.chat.editor import Editor
from earlyfill.core import DRAFT_START_CHARS
from earlyfill.limits import RateLimit
from earlyfill.protocol import DRAFT_SLOTS
from tests.support.relay import relay_to
from tests.support.servers import Served, ask, eventually, serve, serve_function


async def echo(request):
    yield " | ".join(message.text for message in request.messages)


def held(chat):
    return {each.text: each.reply for each in chat._drafts._slots.values() if each.reply}


async def typed(chat, text, **arguments):
    await chat.input(text, **arguments)
    await eventually(lambda: text in held(chat))


async def frames_until(wire, is_last):
    frames = [json.loads(await wire.socket.recv())]
    while not is_last(frames[-1]):
        frames.append(json.loads(await wire.socket.recv()))
    return frames


async def test_a_reply_starts_with_no_answer_from_the_server(tiny, reference):
    async with (
        serve(tiny, send_drafts=True, max_tokens=12) as server,
        relay_to(server.http) as relay,
        Served(relay.http).connect(drafts=True) as chat,
    ):
        await typed(chat, "what is?")
        relay.deaf = True
        first = await anext(aiter(await chat.submit("what is?")))
        await eventually(lambda: server.metric("shown_drafts_total", outcome="kept"))
        relay.cut()
    assert first
    assert reference.reply("what is?", max_tokens=12).startswith(first)


async def test_the_pieces_add_up_to_the_reply_with_no_repeat(tiny, reference):
    async with (
        serve(tiny, send_drafts=True, max_tokens=200) as server,
        server.connect(drafts=True) as chat,
    ):
        earlier = []
        for text in ("what is?", "why 😀?", "why 😀?"):
            await typed(chat, text)
            pieces = [piece async for piece in await chat.submit(text)]
            assert "".join(pieces) == reference.reply(*earlier, text, max_tokens=200)
            earlier += [text, "".join(pieces)]
        assert server.metric("shown_drafts_total", outcome="kept") == 3


@pytest.mark.parametrize(("flag", "hello"), [(True, {}), (False, {"drafts": True})])
async def test_it_takes_both_the_flag_and_a_client_that_asks(flag, hello):
    async with serve_function(echo, send_drafts=flag) as server, server.raw(**hello) as wire:
        await wire.send("input", text="why?")
        frames = await frames_until(wire, lambda frame: frame.get("drafted_tokens"))
        await wire.send("submit", id="1", text="why?")
        frames += await frames_until(wire, lambda frame: frame["type"] == "done")
    assert {frame["type"] for frame in frames} == {"status", "delta", "done"}
    assert "drafts" not in wire.ready


def test_it_is_refused_together_with_check_submit():
    with pytest.raises(SetupError, match="check_submit"):
        create_app(Settings(send_drafts=True), backend=echo, check_submit=echo)


async def test_nothing_after_submitted_is_sent_ahead():
    async def agent(request):
        yield Reasoning("A refund.")
        yield "Looking. "
        await request.submitted()
        yield "Refunded."

    async with serve_function(agent, send_drafts=True) as server, server.raw(drafts=True) as wire:
        await wire.send("input", text="refund?")
        frames = await frames_until(wire, lambda frame: frame.get("reply"))
        await wire.send("submit", id="1", text="refund?")
        frames += await frames_until(wire, lambda frame: frame["type"] == "done")
    drafts = [(each["reasoning"], each["reply"]) for each in frames if each["type"] == "draft"]
    assert drafts == [("A refund.", ""), ("A refund.", "Looking. "), ("", "")]
    assert frames[-1]["text"] == "Looking. Refunded."


@pytest.mark.parametrize(
    "change",
    [{"text": "why?!"}, {"replaces": "a"}, {"reply_prefix": "So"}, {"id": "a"}],
    ids=str,
)
async def test_a_draft_is_not_shown_for_another_submit(change):
    async with (
        serve_function(echo, send_drafts=True, allow_client_prefix=True) as server,
        server.connect(drafts=True) as chat,
    ):
        await ask(chat, "why?", id="a")
        await typed(chat, "why?")
        reply = await chat.submit(**{"text": "why?"} | change)
        assert reply._pieces == []
        assert "".join([piece async for piece in reply]) == (await reply.done()).text


async def test_drafts_follow_the_turn_that_is_replaced(tiny, reference):
    async with (
        serve(tiny, send_drafts=True, max_tokens=6) as server,
        server.connect(drafts=True) as chat,
    ):
        await ask(chat, "what", id="a")
        await typed(chat, "why?")
        await chat.input("why?", replaces="a")
        slots = chat._drafts._slots.values()
        await eventually(lambda: [each.replaces for each in slots if each.reply] == ["a"])
        assert reference.reply("why?", max_tokens=6).startswith(held(chat)["why?"])


async def test_only_a_draft_with_its_own_texts_context_is_sent():
    answer = asyncio.Event()

    async def context(event):
        if event["text"] == "dogs?":
            await answer.wait()
        return f"About {event['text']}"

    asked = []

    async def agent(request):
        asked.append(request.messages[-1].text)
        yield asked[-1]

    async with (
        serve_function(agent, {"context": context}, send_drafts=True) as server,
        server.connect(drafts=True) as chat,
    ):
        await typed(chat, "cats?")
        await chat.input("dogs?")
        await eventually(lambda: "About cats?\n\ndogs?" in asked and not held(chat))
        answer.set()
        await eventually(lambda: held(chat))
        assert held(chat) == {"dogs?": "About dogs?\n\ndogs?"}


async def test_drafts_are_few_and_short_and_go_with_the_box(tiny):
    async with (
        serve(tiny, send_drafts=True, max_tokens=4) as server,
        server.connect(drafts=True) as chat,
    ):
        for number in range(DRAFT_SLOTS + 2):
            await typed(chat, f"{'what ' * number}is?")
        assert len(held(chat)) == DRAFT_SLOTS
        await chat.input("")
        assert not held(chat)
        await eventually(lambda: not chat._drafts._text)

    async def wordy(_):
        yield "word " * 1000

    async with (
        serve_function(wordy, send_drafts=True) as server,
        server.connect(drafts=True) as chat,
    ):
        await typed(chat, "why?")
        assert len(held(chat)["why?"]) == DRAFT_START_CHARS
        assert "".join([piece async for piece in await chat.submit("why?")]) == "word " * 1000


async def test_a_draft_that_fails_is_taken_back():
    fail = asyncio.Event()

    async def agent(_):
        yield "So far"
        await fail.wait()
        raise ValueError

    async with (
        serve_function(agent, send_drafts=True) as server,
        server.connect(drafts=True) as chat,
    ):
        await typed(chat, "why?")
        fail.set()
        await eventually(lambda: not held(chat))


@pytest.mark.parametrize("real", ["Run two", "Run"])
async def test_the_stored_reply_wins_over_a_draft_that_the_server_had_dropped(real):
    replies = itertools.chain(["Run one"], itertools.repeat(real))

    async def agent(_):
        yield next(replies)

    async with (
        serve_function(agent, send_drafts=True) as server,
        server.connect(drafts=True) as chat,
    ):
        await typed(chat, "why?")
        await chat._socket.send('{"type": "input", "text": ""}')  # its answer comes too late
        reply = await chat.submit("why?")
        pieces = aiter(reply)
        assert await anext(pieces) == "Run one"
        with pytest.raises(EarlyfillError) as raised:
            await anext(pieces)
        assert raised.value.code == "withdrawn"
        assert "".join([piece async for piece in reply]) == real
        assert server.metric("shown_drafts_total", outcome="replaced") == 1


@pytest.mark.parametrize("code", ["overloaded", "rate_limited"])
async def test_a_refused_submit_is_counted(monkeypatch, code):
    async with (
        serve_function(echo, send_drafts=True) as server,
        server.connect(drafts=True) as chat,
    ):
        await typed(chat, "why?")
        server.services.replies.is_draining = True
        monkeypatch.setattr(RateLimit, "allows", lambda _: code != "rate_limited")
        with pytest.raises(EarlyfillError) as raised:
            await ask(chat, "why?")
        assert raised.value.code == code
        assert server.metric("shown_drafts_total", outcome="failed") == 1


async def test_a_long_draft_is_looked_at_only_while_its_start_grows(monkeypatch):
    async def agent(_request):
        for _ in range(3000):
            yield "word "

    looks, look = [], Editor._draft_starts
    monkeypatch.setattr(Editor, "_draft_starts", lambda editor: looks.append(1) or look(editor))
    async with (
        serve_function(agent, send_drafts=True) as server,
        server.connect(drafts=True) as chat,
    ):
        await chat.input("why?")
        await eventually(lambda: chat.status.drafted_tokens == 3000)
    assert 0 < len(looks) < 100
