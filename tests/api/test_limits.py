import asyncio
import json
import random
from contextlib import AsyncExitStack

import pytest
import websockets

from earlyfill import EarlyfillError
from earlyfill.chat.history import public_id
from earlyfill.limits import RateLimit
from tests.support.servers import SECRET, ask, eventually, serve, token


async def test_connections_are_limited_in_all_and_for_each_user(tiny):
    async with serve(tiny, auth_secret=SECRET, max_connections=3, user_connections=2) as server:
        async with AsyncExitStack() as stack:
            answers = []
            for user in ("ann", "ann", "ann", "bob"):
                wire = await stack.enter_async_context(server.raw(token=token(user)))
                answers.append(wire.ready.get("code"))
            assert answers == [None, None, "rate_limited", None]
            with pytest.raises(EarlyfillError, match="The server is full"):
                await stack.enter_async_context(server.connect(token=token("cy")))
        await eventually(lambda: server.metric("connections") == 0)
        async with server.connect(token=token("ann")) as chat:
            assert chat.ready.session


async def test_a_connection_that_never_says_hello_is_closed(tiny):
    async with serve(tiny, hello_seconds=0.05) as server, server.raw(greet=False) as wire:
        assert "hello" in (await wire.receive())["message"]
        with pytest.raises(websockets.ConnectionClosed):
            await wire.receive()


async def test_a_flood_of_keys_is_refused_and_the_submit_still_passes(tiny, reference):
    async with serve(tiny, messages_per_second=2, max_tokens=8) as server, server.raw() as wire:
        for count in range(200):
            await wire.send("input", text="x" * count)
        await wire.send("submit", id="1", text="why")
        errors = []
        while (message := await wire.receive())["type"] != "done":
            errors += [message["code"]] if message["type"] == "error" else []
    assert set(errors) == {"rate_limited"}
    assert len(errors) < 20
    assert message["text"] == reference.reply("why", max_tokens=8)


def test_the_rate_limit_allows_a_burst_and_then_its_rate():
    now = 0
    limit = RateLimit(5, clock=lambda: now)
    assert sum(limit.allows() for _ in range(100)) == 50
    now = 2
    assert sum(limit.allows() for _ in range(100)) == 10


async def test_a_full_queue_refuses_at_once_and_then_recovers(tiny, puppet):
    async with (
        serve(tiny, max_replies=1) as server,
        server.connect() as one,
        server.connect() as two,
    ):
        running = await one.submit("why")
        await eventually(lambda: puppet.asked)
        with pytest.raises(EarlyfillError) as refusal:
            await ask(two, "what")
        assert refusal.value.code == "overloaded"
        await one.delete()
        with pytest.raises(EarlyfillError):
            await running.done()
        puppet.say("Because")
        assert (await ask(two, "what")).text == "Because"


async def test_a_user_cannot_leave_more_replies_running_than_connections(tiny, puppet):
    async with serve(tiny, auth_secret=SECRET, user_connections=1) as server:
        async with server.connect(token=token()) as chat:
            await chat.submit("why")
        await eventually(lambda: server.metric("connections") == 0)
        async with server.connect(token=token()) as chat:
            with pytest.raises(EarlyfillError, match="other replies"):
                await ask(chat, "what")


async def test_a_reader_who_never_reads_is_dropped_and_keeps_the_turn(server, puppet):
    async with server.raw() as wire:
        puppet.say("x" * 200_000)
        await wire.turn("1", "why")
        wire.socket.transport.pause_reading()
        for _ in range(200):
            await wire.socket.send(json.dumps({"type": "submit", "id": "1", "text": "why"}))
        await eventually(lambda: server.metric("connections") == 0)
        wire.socket.transport.abort()
    async with server.connect(session=wire.ready["session"]) as chat:
        assert len(chat.ready.history) == 1


async def test_a_frame_over_the_limit_closes_the_connection(server):
    async with server.raw() as wire:
        with pytest.raises(websockets.ConnectionClosed):  # noqa: PT012 - either call may notice
            await wire.send("input", text="x" * 5 * 2**20)
            await wire.receive()


async def test_beside_a_reply_clients_that_type_much_send_only_at_pauses(server, gate):
    async with server.connect() as chat, server.connect() as other, server.connect() as third:
        reply = await other.submit("why")
        await eventually(lambda: server.services.backend.model.engine._in_flight)
        while not chat.status.debounce_ms:
            for each in (chat, third, other):  # the last one's keys get no work, and don't count
                await each.input("x" * random.randint(1, 9))
                await asyncio.sleep(0.01)
        gate.allow()
        await reply.done()
        assert not other.status.debounce_ms
        frames, send = [], chat._socket.send
        chat._socket.send = lambda frame: frames.append(frame) or send(frame)
        for text in ("w", "wh", "why", "why?"):
            await chat.input(text)
        await eventually(lambda: frames and chat.status.drafted_tokens)
        assert [json.loads(frame)["text"] for frame in frames] == ["why?"]


async def test_an_overloaded_server_spends_nothing_on_typing_until_it_recovers(server, monkeypatch):
    async with server.connect() as chat:
        with monkeypatch.context() as patch:
            patch.setattr("earlyfill.engine.engine._OVERLOAD_REPLIES", -1)
            await chat.input("why?")
            await eventually(lambda: chat.status.debounce_ms == 3000)
            await eventually(lambda: server.metric("shed_total", reason="load"))
            assert (await ask(chat, "why?")).stats.speculative_tokens == 0
        await chat.input("what is?")
        await eventually(lambda: chat.status.drafted_tokens)
        assert not chat.status.debounce_ms


async def test_a_delete_past_the_rate_waits_and_still_erases(tiny):
    async with serve(tiny, messages_per_second=2, max_tokens=1) as server, server.connect() as chat:
        await ask(chat, "why")
        session = chat.ready.session
        for _ in range(40):
            await chat.cancel("none")
        await asyncio.wait_for(chat.delete(), 30)
        async with server.connect(session=session) as again:
            assert again.ready.history == []


async def test_superseded_sockets_that_never_read_count_and_are_cut_off(server, puppet):
    async with server.raw() as first:
        puppet.say("x" * 12_000_000)
        await first.turn("1", "why")
    async with AsyncExitStack() as stack:
        wires = [await stack.enter_async_context(server.raw(greet=False)) for _ in range(3)]
        for wire in wires:
            wire.socket.transport.pause_reading()
            stack.callback(wire.socket.transport.abort)
            await wire.send("hello", protocol=1, session=first.ready["session"])
        await eventually(lambda: len(server.sockets) == 1)
        assert server.metric("connections") == 1


@pytest.mark.parametrize("has_ended", [False, True])
async def test_a_reply_longer_than_the_reader_buffer_is_resumed(tiny, puppet, has_ended):
    text = "x" * 5000
    async with serve(tiny, reader_buffer=1000) as server:
        async with server.connect() as chat:
            puppet.say("<think>" + "y" * 5000, "</think>" + text, end=has_ended)
            reply = await chat.submit("why")
            await (reply.done() if has_ended else anext(aiter(reply)))
        async with server.connect(session=chat.ready.session) as again:
            reply = await again.submit("why", id=reply.id)
            puppet.say()
            assert (await reply.done()).text == text


async def test_a_box_that_is_emptied_during_overload_leaves_memory(server, monkeypatch):
    async with server.connect() as chat:
        await chat.input("xylophone?")
        await eventually(lambda: chat.status.drafted_tokens)
        box = server.registry._open[public_id(chat.ready.session)].box
        session = box.session
        monkeypatch.setattr("earlyfill.engine.engine._OVERLOAD_REPLIES", -1)
        await chat.input("")
        await eventually(lambda: len(session._sequence.cached) == session._sequence.sent)
        assert not any([box.drafts.held(), box._planner.wanted, session._prompts])
