import asyncio

import httpx
import psutil
import pytest

from earlyfill import EarlyfillError
from tests.support.programs import copy_example, find_program, running, with_our_programs
from tests.support.servers import Served, ask, eventually, serve
from tests.support.stand_in import stand_in


@pytest.fixture
async def replicas(tiny, redis_url):
    async with serve(tiny, store=redis_url) as one, serve(tiny, store=redis_url) as other:
        yield one, other


async def history(server, session):
    async with server.connect(session=session) as chat:
        return [(turn.text, turn.reply) for turn in chat.ready.history]


async def test_a_conversation_can_go_back_and_forth(replicas, puppet):
    session = None
    for number, server in enumerate(replicas * 2):
        async with server.connect(session=session) as chat:
            session = chat.ready.session
            puppet.say("reply")
            await ask(chat, str(number))
    assert [text for text, _ in await history(replicas[0], session)] == ["0", "1", "2", "3"]


async def test_a_stale_replica_overwrites_no_turn(replicas, puppet):
    async with replicas[0].connect() as stale:
        puppet.say("a")
        await ask(stale, "one")
        async with replicas[1].connect(session=stale.ready.session) as current:
            puppet.say("b")
            await ask(current, "two")
        puppet.say("c")
        with pytest.raises(EarlyfillError) as failure:
            await ask(stale, "three")
    assert failure.value.code == "superseded"
    assert await history(replicas[0], stale.ready.session) == [("one", "a"), ("two", "b")]


async def test_a_reply_asked_of_both_replicas_is_stored_once_as_the_client_saw_it(replicas, puppet):
    async with replicas[0].connect() as left:
        puppet.say("a")
        await ask(left, "one")
        await left.submit("two", id="2")
        await eventually(lambda: len(puppet.asked) == 2)
    async with replicas[1].connect(session=left.ready.session) as moved:
        puppet.say("unseen")
        await eventually(
            lambda: replicas[0].metric("turns_total", mode="draft", reason="stop") == 2
        )
        puppet.say("seen")
        await ask(moved, "two", id="2")
    assert await history(replicas[0], left.ready.session) == [("one", "a"), ("two", "seen")]


async def test_the_example_loses_no_turn_when_a_replica_is_killed(tmp_path):
    find_program("nginx"), find_program("redis-server")
    front, *backs, _ = copy_example("replicas", tmp_path, [8000, 8001, 8002, 6390])
    server = Served(f"http://127.0.0.1:{front}")
    async with stand_in() as engine, httpx.AsyncClient(trust_env=False) as http:
        command = [tmp_path / "run", "--backend=sglang", f"--backend-url={engine.url}"]

        async def connections(port):
            for _ in range(600):
                try:
                    return (
                        "earlyfill_connections 1"
                        in (await http.get(f"http://127.0.0.1:{port}/metrics")).text
                    )
                except httpx.TransportError:
                    await asyncio.sleep(0.1)
            raise TimeoutError

        with running(command, front, env=with_our_programs()) as example:
            await asyncio.gather(*map(connections, backs))
            async with server.connect(origin=server.http) as chat:
                first = await ask(chat, "one")
                (used,) = [port for port in backs if await connections(port)]
                children = psutil.Process(example.pid).children()
                next(each for each in children if str(used) in each.cmdline()).kill()
            async with server.connect(session=chat.ready.session) as chat:
                second = await ask(chat, "two")
            assert await history(server, chat.ready.session) == [
                ("one", first.text),
                ("two", second.text),
            ]
