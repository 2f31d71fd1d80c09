import asyncio
import json
import random
import signal
from contextlib import suppress

import httpx
import pytest

from earlyfill import EarlyfillError, Options
from earlyfill.engine import engine
from tests.support.servers import ask, eventually, serve, serve_in_process


async def test_every_turn_that_got_its_done_outlasts_a_kill(tiny, tmp_path):
    rng, sessions, finished = random.Random(0), [None] * 4, [[] for _ in range(4)]

    async def chatter(server, user):
        with suppress(ConnectionError):
            async with server.connect(session=sessions[user]) as chat:
                sessions[user] = chat.ready.session
                history = [(turn.id, turn.reply) for turn in chat.ready.history]
                assert history[: len(finished[user])] == finished[user]
                assert len(history) <= len(finished[user]) + 1  # stored, with its done on the way
                finished[user] = history
                while True:
                    done = await ask(chat, "a")
                    finished[user].append((done.id, done.text))

    flags = [f"--model={tiny}", "--max-tokens=2", f"--cache-dir={tmp_path / 'caches'}"]
    for _ in range(3):
        async with serve_in_process(*flags) as server:
            enough = [len(turns) + rng.randint(2, 8) for turns in finished]
            chatters = asyncio.gather(*(chatter(server, user) for user in range(4)))
            await eventually(
                lambda: chatters.done() or all(map(int.__ge__, map(len, finished), enough))  # noqa: B023
            )
            server.process.kill()
            await chatters
    assert min(map(len, finished)) >= 6


async def test_sigterm_lets_a_reply_end_and_nothing_unsent_is_written(tiny, tmp_path):
    flags = [f"--model={tiny}", "--log-level=debug", f"--cache-dir={tmp_path / 'caches'}"]
    async with serve_in_process(*flags, "--shutdown-seconds=60") as server:
        async with server.connect(options=Options(max_tokens=400)) as chat:
            await chat.input("xylophone?")
            await eventually(lambda: chat.status.drafted_tokens)
            await ask(chat, "what")
            reply = await chat.submit("why")
            await anext(aiter(reply))
            await chat.input("xylophone again")
            async with httpx.AsyncClient(trust_env=False) as http:
                metrics = (await http.get(f"{server.http}/metrics")).content
            server.process.send_signal(signal.SIGTERM)
            assert (await reply.done()).reason != "cancelled"
        assert await server.process.wait() == 0

    log = await server.log
    written = [log, metrics, *(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())]
    assert not any(b"xylophone" in each or chat.ready.session.encode() in each for each in written)
    events = [json.loads(line) for line in log.splitlines()]
    assert sum("output_tokens" in event for event in events) == 2


async def test_a_reply_that_outlasts_the_grace_is_stored_as_far_as_it_got(tiny, tmp_path, puppet):
    store = str(tmp_path / "chats.db")
    async with serve(tiny, store=store) as server, server.connect() as chat:
        puppet.say("Half", end=False)
        await anext(aiter(await chat.submit("why")))
    async with (
        serve(tiny, store=store) as server,
        server.connect(session=chat.ready.session) as chat,
    ):
        assert [(turn.reply, turn.reason) for turn in chat.ready.history] == [("Half", "cancelled")]


async def test_a_full_disk_gives_an_error_and_the_server_goes_on(tiny, tmp_path):
    async with serve(tiny, store=str(tmp_path / "chats.db"), max_tokens=2) as server:
        async with server.connect() as chat:
            first = await ask(chat, "why")
            server.services.store._db.execute("PRAGMA max_page_count = 1")
            with pytest.raises(EarlyfillError, match="wasn't saved"):
                await ask(chat, "the university " * 400, replaces=first.id)
            server.services.store._db.execute("PRAGMA max_page_count = 1000")
            await ask(chat, "what")
        async with server.connect(session=chat.ready.session) as again:
            assert [turn.text for turn in again.ready.history] == ["why", "what"]


async def test_a_fault_outside_the_forward_pass_gives_an_error_too(server, monkeypatch):
    plan = engine.plan_pass

    def faulty(*arguments):
        return plan(*arguments) and 1 / 0

    async with server.connect(mode="off") as chat:
        with monkeypatch.context() as patch, pytest.raises(EarlyfillError, match="model failed"):
            await ask(patch.setattr(engine, "plan_pass", faulty) or chat, "why")
        assert (await ask(chat, "why")).text


async def test_the_metrics_add_up(server):
    async with server.connect() as chat:
        await chat.input("what is the university?")
        await eventually(lambda: chat.status.drafted_tokens)
        await chat.input("why?")
        await eventually(lambda: chat.status.rolled_back_tokens and chat.status.drafted_tokens)
        stats = (await ask(chat, "why?")).stats
    assert server.metric("speculative_tokens_total", outcome="wasted") == stats.wasted_tokens > 0
    useful = server.metric("speculative_tokens_total", outcome="useful")
    assert useful == stats.speculative_tokens - stats.wasted_tokens
    early = sum(server.metric("computed_tokens_total", kind=kind) for kind in ("typing", "draft"))
    assert early == stats.speculative_tokens
    assert server.metric("draft_adoptions_total", adoption=stats.adoption) == 1
    assert server.metric("queue_seconds_count", mode="draft") == 1
    assert server.metric("queue_depth", kind="reply") == 0
