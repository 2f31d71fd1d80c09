import asyncio

import pytest
import websockets

from earlyfill import EarlyfillError
from tests.support.servers import ask, eventually


async def test_a_reply_goes_on_through_a_disconnect_and_streams_again(server, gate, reference):
    async with server.raw() as wire:
        await wire.send("submit", id="1", text="what is")
        gate.allow(4)
        await wire.until("delta")
    async with server.raw(session=wire.ready["session"]) as wire:
        assert wire.ready["running"] == {"id": "1", "text": "what is"}
        assert wire.ready["history"] == []
        await wire.send("submit", id="1", text="what is")
        first = await wire.receive()
        gate.allow()
        *rest, done = await wire.until("done")
    assert done["text"] == "".join(delta["text"] for delta in [first, *rest])
    assert done["text"] == reference.reply("what is", max_tokens=12)


async def test_a_repeated_submit_adds_no_turn_and_other_text_is_refused(server):
    async with server.raw() as wire:
        done = await wire.turn("1", "what is")
        assert await wire.turn("1", "what is") == done
        await wire.send("submit", id="1", text="why")
        assert (await wire.receive())["code"] == "bad_message"
    async with server.raw(session=wire.ready["session"]) as wire:
        turn = {"id": "1", "text": "what is", "reply": done["text"], "reason": done["reason"]}
        assert wire.ready["history"] == [turn]
        assert "running" not in wire.ready


async def test_an_unknown_session_is_not_adopted(server):
    async with server.connect(session="chosen-by-the-client") as chat:
        assert chat.ready.session != "chosen-by-the-client"
        assert len(chat.ready.session) >= 32


async def test_a_newer_connection_takes_over(server):
    async with server.raw() as older, server.raw(session=older.ready["session"]) as newer:
        assert (await older.receive())["code"] == "superseded"
        with pytest.raises(websockets.ConnectionClosed):
            await older.receive()
        assert (await newer.turn("1", "why"))["type"] == "done"


async def test_the_client_says_why_it_lost_a_reply(server, gate):
    async with server.connect() as older:
        reply = await older.submit("why")
        async with server.connect(session=older.ready.session):
            with pytest.raises(EarlyfillError) as failure:
                await reply.done()
    assert failure.value.code == "superseded"


async def test_unsent_text_is_dropped_on_a_disconnect_and_never_logged(server, caplog):
    caplog.set_level("DEBUG", "earlyfill")
    async with server.connect() as chat:
        await chat.input("my secret?")
        await eventually(lambda: chat.status.drafted_tokens)
    async with server.connect(session=chat.ready.session) as again:
        assert again.ready.session == chat.ready.session
        stats = (await ask(again, "my secret?")).stats
    assert stats.drafted_tokens == 0
    assert stats.wasted_tokens == stats.speculative_tokens > 0
    assert "secret" not in caplog.text


async def test_nobody_is_left_in_a_conversation_that_is_deleted_as_they_join(server):
    async with server.raw() as deleter, server.raw(greet=False) as joiner:
        await deleter.send("delete")
        await joiner.send("hello", protocol=1, session=deleter.ready["session"])
        session = (await joiner.receive())["session"]
        await joiner.turn("1", "why")
        async with server.raw(session=session):
            assert server.metric("conversations") == 1 + (session != deleter.ready["session"])
            assert (await asyncio.wait_for(joiner.receive(), 10))["code"] == "superseded"
