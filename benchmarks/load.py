"""This module loads the server with simultaneous replies, idle connections and a soak test."""

import asyncio
import random
import time
from contextlib import AsyncExitStack, suppress
from tempfile import TemporaryDirectory

from earlyfill import EarlyfillError, Options
from earlyfill.bench.target import Target, start_server
from earlyfill.bench.traces import generate_traces
from earlyfill.chat.registry import LINGER_SECONDS

from .page import table
from .run import SMALL_MODEL, Run

_TOPICS = ("a lighthouse", "a robot", "a baker", "a storm", "a fox", "a train", "a queen", "a well")
_ROUNDS = 3
_SOAK_MINUTES = 10
_GAUGES = {
    "turns": "earlyfill_turns_total",
    "evictions": "earlyfill_cache_evictions_total",
    "conversations held": "earlyfill_conversations",
}


def measure(run: Run) -> str:
    with start_server([f"--model={SMALL_MODEL}"]) as server:
        rounds = [asyncio.run(_eight_at_once(server)) for _ in range(run.capped(_ROUNDS))]
        idle = asyncio.run(_idle_mb(server))
    speeds = table(
        ["tokens a second, one reply at a time", "eight at once", "same replies"], rounds
    )
    return f"{speeds}\n\n1,000 idle connections take {idle:.0f} MB."


def soak(run: Run) -> str:
    with TemporaryDirectory() as folder:
        files = [f"--store={folder}/chats.db", f"--cache-dir={folder}", "--cache-dir-size=500MiB"]
        with start_server([f"--model={SMALL_MODEL}", "--kv-memory=200MiB", *files]) as server:
            rows = asyncio.run(_soak(server, run.capped(_SOAK_MINUTES)))
    return table(["when", "resident, MB", "cache, MB", *_GAUGES], rows)


async def _megabytes(server: Target, metric: str = "process_resident_memory_bytes") -> float:
    return (await server.metric(metric) or 0) / 1e6


async def _eight_at_once(server: Target) -> list[str]:
    async def story(topic: str) -> tuple[str, int]:
        async with server.connect("off", Options(temperature=0, max_tokens=128)) as chat:
            done = await (await chat.submit(f"Write a long story about {topic}.")).done()
            await chat.delete()
            return done.text, done.stats.output_tokens or 0

    started = time.perf_counter()
    alone = [await story(topic) for topic in _TOPICS]
    between = time.perf_counter()
    together = await asyncio.gather(*map(story, _TOPICS))
    tokens = sum(count for _, count in alone)
    one, eight = tokens / (between - started), tokens / (time.perf_counter() - between)
    same = sum(a == b for a, b in zip(alone, together, strict=True))
    return [f"{one:.0f}", f"{eight:.0f} ({eight / one:.1f}×)", f"{same} of {len(_TOPICS)}"]


async def _idle_mb(server: Target) -> float:
    before = await _megabytes(server)
    async with AsyncExitStack() as stack:
        for _ in range(1000):
            await stack.enter_async_context(server.connect("draft"))
        return await _megabytes(server) - before


async def _soak(server: Target, minutes: int) -> list[list[str]]:
    texts = [trace.text for trace in generate_traces()]
    deadline = time.monotonic() + minutes * 60

    async def visit(rng: random.Random, session: str | None) -> str | None:
        async with server.connect("draft", Options(max_tokens=24), session=session) as chat:
            text = " ".join(rng.choices(texts, k=rng.choice([1, 1, 1, 12])))
            for _ in range(rng.choice([0, 0, 0, 3000])):  # a flood
                await chat.input(text[: rng.randrange(len(text))])
            for length in range(max(0, len(text) - 30), len(text) + 1):
                await chat.input(text[:length])
                await asyncio.sleep(rng.expovariate(10))
            action = rng.choice(["leave", "leave in mid-reply", "cancel", "wait", "wait", "delete"])
            if action != "leave":
                reply = await chat.submit(text)
                await asyncio.sleep(rng.random() / 2)
                if action == "cancel":
                    await chat.cancel(reply.id)
                if action == "delete":
                    await chat.delete()
                elif action != "leave in mid-reply":
                    await reply.done()
            return chat.ready.session if len(chat.ready.history) < 4 else None

    async def visitor(rng: random.Random) -> None:
        session = None
        while time.monotonic() < deadline:
            with suppress(EarlyfillError):  # such as busy, after leaving in mid-reply
                session = await visit(rng, session)

    async def reading(when: str) -> list[str]:
        figures = [await _megabytes(server), await _megabytes(server, "earlyfill_cache_bytes")]
        figures += [await server.metric(name) or 0 for name in _GAUGES.values()]
        return [when, *(f"{figure:,.0f}" for figure in figures)]

    rows = [await reading("before")]
    visitors = asyncio.gather(*(visitor(random.Random(seed)) for seed in range(12)))
    for fifth in range(1, 6):
        await asyncio.sleep(minutes * 60 / 5)
        rows.append(await reading(f"minute {minutes * fifth / 5:g}"))
    await visitors
    await asyncio.sleep(LINGER_SECONDS + 5)
    return [*rows, await reading("after")]
