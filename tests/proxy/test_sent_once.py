"""A request that may have reached the engine is never sent again."""

import asyncio
from contextlib import asynccontextmanager

import httpx
import pytest

from benchmarks.loopback import free_port
from tests.support.application import application, asking
from tests.support.servers import eventually, serve

WHOLE = b'{"choices": [{"message": {"content": "Four."}, "finish_reason": "stop"}]}'


class Engine:
    """It sends these bytes to a completion once the test lets it, and then drops the connection."""

    def __init__(self, answer=b""):
        self.answer, self.completions, self.may_answer = answer, 0, asyncio.Event()

    async def handle(self, reader, writer):
        if (await reader.read(65536)).startswith(b"POST"):
            self.completions += 1
            await self.may_answer.wait()
            writer.write(self.answer)
        else:
            writer.write(answer_of(b"404 Not Found", b""))
        await asyncio.sleep(0.01)
        writer.close()


def answer_of(status, body, length=None):
    head = b"HTTP/1.1 %s\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
    return head % (status, length or len(body)) + body


@asynccontextmanager
async def in_front_of(engine, unreachable=0):
    """The engine is given as two replicas."""
    ports = [free_port(), free_port()]
    servers = [
        await asyncio.start_server(engine.handle, "127.0.0.1", p) for p in ports[unreachable:]
    ]
    urls = [f"http://127.0.0.1:{port}" for port in ports]
    serving = serve(None, api=True, backend="openai", backend_url=urls, mode="draft")
    async with application(serving) as app:
        yield app
    for server in servers:
        server.close()


@pytest.mark.parametrize("hinted", [False, True])
@pytest.mark.parametrize(
    ("answer", "status"), [(b"", 502), (answer_of(b"500 Oops", b"{}"), 500)], ids=["drop", "500"]
)
async def test_an_engine_that_fails_after_working_gets_it_once(answer, status, hinted):
    async with in_front_of(engine := Engine(answer)) as app:
        if hinted:
            await app.hint(asking("why?"))
            await eventually(lambda: engine.completions)
        asked = asyncio.create_task(app.complete(asking("why?")))
        await eventually(lambda: engine.completions and app.metric("queue_depth", kind="reply"))
        engine.may_answer.set()
        assert ((await asked).status_code, engine.completions) == (status, 1)


@pytest.mark.parametrize("unreachable", [0, 1])
async def test_closed_connections_and_unreachable_replicas_cost_no_reply(unreachable):
    (engine := Engine(answer_of(b"200 OK", WHOLE))).may_answer.set()
    async with in_front_of(engine, unreachable) as app:
        answers = [await app.complete(asking(f"{n}")) for n in range(20)]
    assert ({each.content for each in answers}, engine.completions) == ({WHOLE}, 20)


async def test_half_an_object_does_not_pass_for_a_whole_answer():
    (engine := Engine(answer_of(b"200 OK", WHOLE[:20], len(WHOLE)))).may_answer.set()
    async with in_front_of(engine) as app:
        with pytest.raises(httpx.RemoteProtocolError):
            await app.complete(asking("why"))
    assert engine.completions == 1
