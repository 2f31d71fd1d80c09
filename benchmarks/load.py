"""The server under load: replies at once, idle connections, and a soak."""

import asyncio
import random
import time
from contextlib import AsyncExitStack, suppress
from tempfile import TemporaryDirectory

import click
import httpx
from prometheus_client.parser import text_string_to_metric_families

from earlyfill import EarlyfillError, Options
from earlyfill.bench.target import Target, start_server
from earlyfill.bench.traces import generate_traces
from earlyfill.session.directory import LINGER_SECONDS

_TOPICS = ("a lighthouse", "a robot", "a baker", "a storm", "a fox", "a train", "a queen", "a well")


async def figure(server: Target, name: str) -> float:
    async with httpx.AsyncClient(trust_env=False) as http:
        families = text_string_to_metric_families((await http.get(f"{server.base}/metrics")).text)
    return sum(each.value for family in families for each in family.samples if each.name == name)


async def resident_mb(server: Target) -> float:
    return await figure(server, "process_resident_memory_bytes") / 1e6


async def batch(server: Target) -> None:
    async def story(topic: str) -> tuple[str, int]:
        async with server.connect("off", Options(temperature=0, max_tokens=128)) as chat:
            done = await (await chat.submit(f"Write a long story about {topic}.")).done()
            await chat.delete()
            return done.text, done.stats.output_tokens or 0

    for _ in range(3):
        started = time.perf_counter()
        alone = [await story(topic) for topic in _TOPICS]
        between = time.perf_counter()
        together = await asyncio.gather(*map(story, _TOPICS))
        tokens = sum(count for _, count in alone)
        one, eight = tokens / (between - started), tokens / (time.perf_counter() - between)
        click.echo(
            f"tokens a second: {one:.0f} alone, {eight:.0f} eight at once ({eight / one:.1f}×);"
            f" the same replies: {alone == together}"
        )


async def idle(server: Target) -> None:
    before = await resident_mb(server)
    async with AsyncExitStack() as stack:
        for _ in range(1000):
            await stack.enter_async_context(server.connect("draft"))
        click.echo(f"1,000 idle connections: {await resident_mb(server) - before:.0f} MB")


async def soak(server: Target, minutes: float) -> None:
    texts = [trace.text for trace in generate_traces()]
    deadline = time.monotonic() + minutes * 60

    async def visit(rng: random.Random, session: str | None) -> str | None:
        async with server.connect("draft", Options(max_tokens=24), session) as chat:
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

    async def report(when: str) -> None:
        names = ("cache_bytes", "conversations", "turns_total", "cache_evictions_total")
        figures = {name: int(await figure(server, f"earlyfill_{name}")) for name in names}
        click.echo(f"{when}: {await resident_mb(server):.0f} MB resident, {figures}")

    await report("before")
    visitors = asyncio.gather(*(visitor(random.Random(seed)) for seed in range(12)))
    while not (await asyncio.wait([visitors], timeout=60))[0]:
        await report("under load")
    await visitors
    await asyncio.sleep(LINGER_SECONDS + 5)
    await report("after")


@click.command(help=__doc__)
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True)
@click.option("--soak-minutes", type=click.FloatRange(0, 60), default=10, show_default=True)
def main(model: str, soak_minutes: float) -> None:
    with TemporaryDirectory() as folder:
        files = [f"--store={folder}/chats.db", f"--cache-dir={folder}", "--cache-dir-size=500MiB"]
        with start_server([f"--model={model}"]) as server:
            asyncio.run(batch(server))
            asyncio.run(idle(server))
        if soak_minutes:
            with start_server([f"--model={model}", "--kv-memory=200MiB", *files]) as server:
                asyncio.run(soak(server, soak_minutes))


if __name__ == "__main__":
    main()
