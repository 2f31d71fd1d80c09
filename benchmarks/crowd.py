"""This measures what a crowd that hints, or has pages open, costs everybody else."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, closing
from functools import partial
from statistics import fmean

import httpx
import websockets
from pydantic_core import to_json

from earlyfill.bench.summary import Percentiles
from earlyfill.bench.target import Target
from earlyfill.bench.traces import Trace
from earlyfill.text import filler

from .page import number, table, wait
from .proxy import SERVICE_SECONDS, asking, before_a_service, complete
from .run import Run

_PEOPLE, _PAGES, _SENDING_PAGES = 300, 1000, 300
_HINT_SECONDS, _CLICK_SECONDS, _ARRIVAL_SECONDS = 1 / 3, 1.8, 10
_MESSAGES, _LONGEST_MESSAGE = 2, 60
_WORDS_IN_10_KB, _TURNS = 1500, 10
_PROBE_SECONDS, _QUIET_SECONDS = 0.2, 10


def measure(run: Run) -> str:
    traces = [each for each in run.held_out("chat") if len(each.text) <= _LONGEST_MESSAGE]
    crowds: dict[str, Callable[[Target], Awaitable[str]]] = {
        f"{_PEOPLE} people hint three times a second": partial(_hinting, traces),
        f"{_PAGES:,} pages are open": _open_pages,
    }
    rows = []
    for name, crowd in crowds.items():
        with before_a_service(SERVICE_SECONDS) as (_, server):
            rows.append([name, *asyncio.run(_beside(crowd, server))])
    headings = ["crowd", "another user, alone", "beside it", "added to the median", "adopted"]
    with before_a_service(SERVICE_SECONDS) as (_, server):
        costs = [[f"{size} kB", asyncio.run(_hint_cost(server, size))] for size in (10, 200)]
    return f"{table(headings, rows)}\n\n{table(['history', 'CPU time for a hint, ms'], costs)}"


async def _beside(crowd: Callable[[Target], Awaitable[str]], server: Target) -> list[str]:
    async def probe_until(ending: Awaitable[object]) -> Percentiles:
        ended, asked = asyncio.ensure_future(ending), []
        async with httpx.AsyncClient(trust_env=False) as http:
            while not ended.done():
                body = asking("another", "Why?")
                asked.append(asyncio.create_task(complete(http, server.base, body)))
                await asyncio.wait([ended], timeout=_PROBE_SECONDS)
            return Percentiles.of(each.first_text_ms for each in await asyncio.gather(*asked))

    alone = await probe_until(asyncio.sleep(_QUIET_SECONDS))
    beside = await probe_until(crowding := asyncio.ensure_future(crowd(server)))
    return [wait(alone), wait(beside), number(beside.p50 - alone.p50), crowding.result()]


async def _hinting(traces: list[Trace], server: Target) -> str:
    async def person(number: int) -> None:
        rng = random.Random(number)
        history = [filler(_WORDS_IN_10_KB // _TURNS, rng) for _ in range(_TURNS)]
        await asyncio.sleep(rng.uniform(0, _ARRIVAL_SECONDS))
        async with _poster(server) as post:
            for trace in rng.sample(traces, min(_MESSAGES, len(traces))):
                started = time.perf_counter()
                for length in range(1, len(trace.text) + 1):
                    await asyncio.sleep(started + length * _HINT_SECONDS - time.perf_counter())
                    await post("hints", asking(str(number), *history, trace.text[:length]))
                await asyncio.sleep(_CLICK_SECONDS)
                head = await post("completions", asking(str(number), *history, trace.text))
                adopted.append(b"x-earlyfill: draft" in head)

    adopted: list[bool] = []
    await asyncio.gather(*map(person, range(_PEOPLE)))
    return f"{fmean(adopted):.0%} of {len(adopted)}"


async def _open_pages(server: Target) -> str:
    """Some of them have just sent a long text, which each completion must be compared with."""
    url, rng = f"{server.socket_url.removesuffix('/ws')}/typing", random.Random(0)
    async with AsyncExitStack() as stack:
        for page in range(_PAGES):
            socket = await stack.enter_async_context(websockets.connect(url, proxy=None))
            reports = [{"type": "input", "text": filler(1000, rng)}, {"type": "send"}]
            screen = " ".join(f"{rng.getrandbits(32):08x}" for _ in range(500))
            reports.insert(0, {"type": "screen", "fingerprints": screen})
            for report in reports * (page >= _PAGES - _SENDING_PAGES):
                await socket.send(to_json(report).decode())
        await asyncio.sleep(_QUIET_SECONDS)
    return ""


async def _hint_cost(server: Target, kilobytes: int) -> str:
    """The figure includes the drafts that the hints cause."""
    rng, text = random.Random(0), "What would you do if you had to choose between the two?"
    history = [filler(_WORDS_IN_10_KB // _TURNS, rng) for _ in range(kilobytes)]
    before, lengths = await server.metric("process_cpu_seconds_total") or 0, range(1, len(text))
    async with _poster(server) as post:
        for length in [*lengths] * 4:
            await post("hints", asking(str(kilobytes), *history, text[:length]))
            await asyncio.sleep(0.07)
    spent = (await server.metric("process_cpu_seconds_total") or 0) - before
    return number(1000 * spent / (4 * len(lengths)))


@asynccontextmanager
async def _poster(server: Target) -> AsyncIterator[Callable[[str, object], Awaitable[bytes]]]:
    """Yield a function that returns the answer's head. httpx would outweigh the server."""
    address = httpx.URL(server.base)
    reader, writer = await asyncio.open_connection(address.host, address.port)

    async def post(route: str, body: object) -> bytes:
        data = to_json(body)
        start = f"POST /v1/chat/{route} HTTP/1.1\r\nHost: {address.host}\r\n"
        writer.write(f"{start}Content-Length: {len(data)}\r\n\r\n".encode() + data)
        head = await reader.readuntil(b"\r\n\r\n")
        if not head.startswith((b"HTTP/1.1 200", b"HTTP/1.1 202")):
            raise ConnectionError(head.decode())
        if b"chunked" in head:
            await reader.readuntil(b"\r\n0\r\n\r\n")
        return head

    with closing(writer):
        yield post
