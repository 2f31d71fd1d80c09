"""Turns that must not be lost, and text that must be gone."""

import asyncio
import sqlite3
import sys
from contextlib import AsyncExitStack, closing

import httpx
import psutil
import pytest
import redis

from earlyfill import EarlyfillError
from tests.support.servers import ask, eventually, serve, serve_function, serve_in_process
from tests.support.stand_in import stand_in

SECOND = 1 / 86_400  # in days


async def echo(request):
    yield f"{len(request.messages)}: {request.messages[-1].text}"


@pytest.fixture
def database(tmp_path):
    return tmp_path / "chats.db"


def holds(folder, text):
    return any(text.encode() in path.read_bytes() for path in folder.iterdir())


async def history(server, chat):
    async with server.connect(session=chat.ready.session) as again:
        return [turn.text for turn in again.ready.history]


async def health(server):
    async with httpx.AsyncClient(trust_env=False) as http:
        return (await http.get(f"{server.http}/healthz")).status_code


async def test_redis_takes_a_burst_of_submits_and_of_resumes(redis_url):
    async with serve_function(echo, store=redis_url) as server, AsyncExitStack() as stack:
        chats = [await stack.enter_async_context(server.connect()) for _ in range(250)]
        with redis.from_url(redis_url) as admin:
            admin.client_pause(500)  # so that all of them wait at once
            await asyncio.gather(*(ask(chat, "why") for chat in chats))
            admin.client_kill_filter(_type="normal", skipme=True)
            admin.client_pause(500)
            assert await asyncio.gather(*(history(server, c) for c in chats)) == [["why"]] * 250


async def test_healthz_follows_redis(redis_url):
    async with serve_function(echo, store=redis_url) as server:
        with redis.from_url(redis_url) as admin:
            admin.client_pause(60_000, all=False)
            assert await health(server) == 503
            admin.client_unpause()
        assert await health(server) == 200


async def test_healthz_notices_a_redis_that_is_full(redis_url):
    async with serve_function(echo, store=redis_url) as server:
        with redis.from_url(redis_url) as admin:
            for limit, status in ((1, 503), (0, 200)):
                admin.config_set("maxmemory", limit)
                assert await health(server) == status


@pytest.mark.skipif(sys.platform != "linux", reason="limits another process's files")
async def test_healthz_notices_a_disk_that_is_full(database):
    async with stand_in() as engine:
        flags = "--backend=sglang", f"--backend-url={engine.url}", f"--store={database}"
        async with serve_in_process(*flags) as server, server.connect() as chat:
            await ask(chat, "kept")
            process, unlimited = psutil.Process(server.process.pid), psutil.RLIM_INFINITY
            size = database.with_name("chats.db-wal").stat().st_size
            for limit, status in ((size, 503), (unlimited, 200)):
                process.rlimit(psutil.RLIMIT_FSIZE, (limit, unlimited))
                assert await health(server) == status
            assert await history(server, chat) == ["kept"]


@pytest.mark.parametrize("place", ["memory", "file", "redis"])
@pytest.mark.parametrize("when", ["before the submit", "before an edit", "during the reply"])
async def test_a_turn_is_kept_when_its_conversation_expires(request, database, place, when):
    store = {"memory": place, "file": str(database)}.get(place)
    store = store or request.getfixturevalue("redis_url")

    async def expiry():
        while await server.services.store.load(ids[0]):  # noqa: ASYNC110
            await asyncio.sleep(0.05)

    async def agent(request):
        ids.append(request.conversation)
        if len(request.messages) > 1:
            await expiry()
        yield "Yes."

    ids = []
    async with (
        serve_function(agent, store=store, retention_days=SECOND, mode="off") as server,
        server.connect() as chat,
    ):
        old = await ask(chat, "old")
        if when != "during the reply":
            await expiry()
        await ask(chat, "new", replaces=old.id if when == "before an edit" else None)
        assert await history(server, chat) == ["new"]


async def test_a_save_that_got_through_unconfirmed_does_not_end_the_chat(monkeypatch):
    async with serve_function(echo) as server, server.connect() as chat:
        save = server.services.store.save

        async def time_out(*arguments):
            await save(*arguments)
            raise TimeoutError

        with monkeypatch.context() as patch:
            patch.setattr(server.services.store, "save", time_out)
            with pytest.raises(EarlyfillError, match="wasn't saved"):
                await ask(chat, "one")
        await ask(chat, "two")
        assert await history(server, chat) == ["two"]


async def test_cache_files_expire_on_an_idle_server(tiny, tmp_path):
    settings = {"cache_dir": tmp_path, "retention_days": SECOND, "max_tokens": 2}
    async with serve(tiny, **settings) as server, server.connect() as chat:
        await ask(chat, "why")
        await eventually(lambda: server.metric("cache_files_total", event="written"))
        await eventually(lambda: not list(tmp_path.glob("*.kv")))


async def test_a_delete_beside_a_reader_says_so_stalls_nobody_and_is_finished_later(database):
    async with (
        serve_function(echo, store=str(database)) as server,
        server.connect() as chat,
        server.connect() as other,
    ):
        await ask(chat, "regretted")
        with closing(sqlite3.connect(database)) as backup:
            backup.executescript("BEGIN; SELECT * FROM turns")
            deleting = asyncio.create_task(chat.delete())
            await eventually(lambda: server.metric("conversations") == 1)
            await ask(other, "why")
            assert not deleting.done()
            with pytest.raises(EarlyfillError, match="another program is reading"):
                await deleting
            assert await history(server, chat) == []
        await eventually(lambda: not holds(database.parent, "regretted"))


async def test_a_locked_store_fails_submits_together_and_still_resumes(database, monkeypatch):
    monkeypatch.setattr("earlyfill.chat.stores.sqlite._LOCK_SECONDS", 2)
    async with (
        serve_function(echo, store=str(database), hello_seconds=1) as server,
        AsyncExitStack() as stack,
    ):
        first, *chats = [await stack.enter_async_context(server.connect()) for _ in range(6)]
        await ask(first, "kept")
        with closing(sqlite3.connect(database)) as locker:
            locker.execute("BEGIN IMMEDIATE")
            asking = [asyncio.create_task(ask(chat, "why")) for chat in chats]
            await eventually(lambda: server.services.replies.running.total() == 5)
            assert await history(server, first) == ["kept"]
            assert not any(each.done() for each in asking)
            assert await health(server) == 503
            await asyncio.wait(asking, return_when=asyncio.FIRST_COMPLETED)
            await asyncio.sleep(1)
            assert all("wasn't saved" in str(each.exception()) for each in asking)
            waiting = asyncio.create_task(ask(chats[0], "what"))
            await eventually(lambda: server.services.replies.running.total())
        assert ((await waiting).text, await health(server)) == ("1: what", 200)


async def test_a_slow_store_is_not_blamed_on_the_hello(monkeypatch):
    async with serve_function(echo, hello_seconds=0.5) as server, server.connect() as chat:
        await ask(chat, "why")
        load = server.services.store.load

        async def slowly(id):
            await asyncio.sleep(1)
            return await load(id)

        monkeypatch.setattr(server.services.store, "load", slowly)
        assert await history(server, chat) == ["why"]
