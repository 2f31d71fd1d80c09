"""Redis as it is run in production: with a replica that takes over, or as a cluster."""

import asyncio
from contextlib import ExitStack, asynccontextmanager
from urllib.parse import urlsplit

import pytest
import redis

from benchmarks.loopback import free_port
from earlyfill import Settings
from earlyfill.chat.stores import open_store
from tests.chat.test_stores import record
from tests.support.programs import redis_server
from tests.support.servers import eventually


@pytest.fixture
def start(tmp_path):
    """Starts a Redis, and returns a client with its `url` and `port`."""
    with ExitStack() as stack:

        def start(*flags):
            url = stack.enter_context(redis_server(tmp_path, *map(str, flags)))
            node = stack.enter_context(redis.from_url(url, retry=None))
            node.url, node.port = url, urlsplit(url).port
            return node

        yield start


@pytest.fixture
async def pair(start):
    primary = start()
    replica = start("--replicaof", "127.0.0.1", primary.port)
    await eventually(lambda: replica.info().get("master_link_status") == "up")
    return primary, replica


@asynccontextmanager
async def opened(url):
    store = open_store(Settings(store=url))
    try:
        yield store
    finally:
        await store.close()


async def survives(url, replica, fail_over):
    async with opened(url) as store:
        await store.save("id", record(1, "a"))
        await eventually(lambda: replica.dbsize() == 2)
        await fail_over()
        await store.save("id", record(2, "a", "b"))
        await store.check()
        assert await store.load("id") == record(2, "a", "b")
    assert replica.hget("earlyfill:v1:id", "revision") == b"2"


async def test_a_primary_that_has_become_a_replica_is_followed_to_its_own(pair):
    primary, replica = pair

    async def swap():
        primary.execute_command("FAILOVER")
        await eventually(lambda: primary.info()["role"] == "slave")

    await survives(primary.url, replica, swap)


async def test_an_address_that_now_leads_to_another_machine_is_followed(pair):
    primary, replica = pair
    target = [primary]

    async def pipe(reader, writer):
        while data := await reader.read(65536):
            writer.write(data)
        writer.close()

    async def forward(reader, writer):
        back, onward = await asyncio.open_connection("127.0.0.1", target[0].port)
        await asyncio.gather(pipe(reader, onward), pipe(back, writer), return_exceptions=True)

    async def swap():
        replica.replicaof("NO", "ONE")
        primary.replicaof("127.0.0.1", free_port())  # open connections still lead to it
        target[0] = replica

    async with await asyncio.start_server(forward, "127.0.0.1", port := free_port()):
        store = await asyncio.to_thread(open_store, Settings(store=f"redis://127.0.0.1:{port}"))
        await store.save("id", record(1, "a"))
        await eventually(lambda: replica.dbsize() == 2)
        await swap()
        await store.save("id", record(2, "a", "b"))
        await store.close()
    assert replica.hget("earlyfill:v1:id", "revision") == b"2"


async def test_sentinel_is_followed_when_the_primary_dies(pair, start, tmp_path):
    primary, replica = pair
    (config := tmp_path / "sentinel.conf").write_text(
        f"sentinel monitor chats 127.0.0.1 {primary.port} 1\n"
        "sentinel down-after-milliseconds chats 1000\n"
    )
    sentinel = start(config, "--sentinel")
    await eventually(lambda: sentinel.sentinel_slaves("chats"))

    async def die():
        primary.shutdown(nosave=True, now=True)

    url = f"redis+sentinel://127.0.0.1:{free_port()},127.0.0.1:{sentinel.port}/chats"
    await survives(url, replica, die)


async def test_a_cluster_saves_lists_and_deletes(start):
    buses = [free_port() for _ in range(2)]
    nodes = [start("--cluster-enabled", "yes", "--cluster-port", bus) for bus in buses]
    for node, slots in zip(nodes, [(0, 8191), (8192, 16383)], strict=True):
        node.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
    nodes[0].execute_command("CLUSTER", "MEET", "127.0.0.1", nodes[1].port, buses[1])
    await eventually(lambda: all(each.cluster("info")["cluster_state"] == "ok" for each in nodes))
    async with opened(nodes[0].url) as store:
        for id in "abcdefgh":
            await store.save(id, record(1, id))
        await store.delete("d")
        await store.check()
        assert await store.load("a") == record(1, "a")
        assert [each.id for each in await store.list_conversations("owner", 9)] == list("hgfecba")
        assert sorted(await store.saved_times()) == list("abcefgh")
    assert all(each.dbsize() for each in nodes)
