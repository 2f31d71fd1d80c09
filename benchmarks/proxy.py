"""This measures what a miss costs and what hints save, in front of a stand-in service."""

import asyncio
import random
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import httpx
from pydantic_core import from_json

from earlyfill.bench.summary import Percentiles
from earlyfill.bench.target import Target, start_server
from earlyfill.bench.traces import Trace
from earlyfill.text import filler
from earlyfill.wire.events import event_data
from earlyfill.wire.interface import Json

from .loopback import free_port, running
from .page import number, table, wait
from .run import Run
from .service import reply_to

SERVICE_SECONDS = 0.6
_TYPISTS = 16
_MISSES = 500
_TOOLS = 36  # of about 700 bytes each, as Open WebUI sends with every request


class Answered(NamedTuple):
    first_text_ms: float
    text: str
    outcome: str | None


@contextmanager
def before_a_service(seconds: float, *flags: str) -> Iterator[tuple[str, Target]]:
    """Yield the service's own address, and earlyfill in front of it."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "benchmarks.service", str(port), str(seconds)]
    ours = ["--api", "--backend=openai", f"--backend-url={url}", "--mode=draft", *flags]
    with running(command, f"{url}/v1/models"), start_server(ours) as server:
        yield url, server


def cost_of_a_miss(run: Run) -> str:
    rng = random.Random(0)
    functions = [{"name": f"f{n}", "description": filler(100, rng)} for n in range(_TOOLS)]
    history = [filler(100, rng) for _ in range(20)]
    bodies = {
        "one question": asking("ann", "Why is the sky blue?"),
        "10 turns and 36 tools": asking("ann", *history, "Why?")
        | {"tools": [{"type": "function", "function": each} for each in functions]},
    }
    with before_a_service(0) as (url, server):
        rows = [
            [name, *asyncio.run(_in_turns(body, [url, server.base], run.capped(_MISSES)))]
            for name, body in bodies.items()
        ]
    return table(["request", "directly", "through earlyfill", "added to the median"], rows)


def typings(run: Run) -> dict[str, list[Trace]]:
    chats = run.held_out("chat")
    alone = [each.model_copy(update={"history": []}) for each in chats]
    return {"chat": chats, "chat, without its history": alone, "click": run.held_out("click")}


def hinted_waits(run: Run) -> str:
    rows = []
    for kind, traces in typings(run).items():
        with before_a_service(SERVICE_SECONDS, "--draft-requests=3") as (_, server):
            rows.append(asyncio.run(_row(server, kind, traces)))
    headings = ["typing", "without hints", "with hints", "adopted", "extra requests for a message"]
    return table([*headings, "right reply"], rows)


async def _in_turns(body: Json, bases: list[str], count: int) -> list[str]:
    waits: dict[str, list[float]] = {base: [] for base in bases}
    async with httpx.AsyncClient(trust_env=False) as http:
        for base in bases * count:
            await asyncio.sleep(0.01)
            waits[base].append((await complete(http, base, body)).first_text_ms)
    direct, through = map(Percentiles.of, waits.values())
    return [wait(direct), wait(through), number(through.p50 - direct.p50)]


async def type_and_send(base: str, traces: list[Trace]) -> tuple[list[Answered], list[float], int]:
    """Return the answers with hints, the waits without, and how many replies were right."""
    plain: list[float] = []
    hinted: list[Answered] = []
    right = 0

    async def typist(first: int) -> None:
        nonlocal right
        user = f"typist {first}"
        async with httpx.AsyncClient(trust_env=False) as http, asyncio.TaskGroup() as hints:
            for trace in traces[first::_TYPISTS]:
                body, started = asking(user, *trace.history, trace.text), time.perf_counter()
                for ms, box in trace.boxes():
                    await asyncio.sleep(started + ms / 1000 - time.perf_counter())
                    hint = asking(user, *trace.history, box)
                    hints.create_task(http.post(f"{base}/v1/chat/hints", json=hint))
                await asyncio.sleep(started + trace.submit_ms / 1000 - time.perf_counter())
                hinted.append(answered := await complete(http, base, body))
                right += answered.text == reply_to(body)
                plain.append((await complete(http, base, body)).first_text_ms)

    await asyncio.gather(*map(typist, range(_TYPISTS)))
    return hinted, plain, right


async def _row(server: Target, kind: str, traces: list[Trace]) -> list[str]:
    base = f"http://127.0.0.1:{server.relay_port}" if server.relay_port else server.base
    before = await server.metric("earlyfill_extra_requests_total") or 0
    hinted, plain, right = await type_and_send(base, traces)
    extra = (await server.metric("earlyfill_extra_requests_total") or 0) - before
    baseline, count = Percentiles.of(plain), len(traces)
    return [
        f"{count} of {kind}",
        wait(baseline),
        wait(Percentiles.of(each.first_text_ms for each in hinted), baseline),
        f"{sum(each.outcome == 'draft' for each in hinted) / count:.0%}",
        f"{extra / count:.1f}",
        f"{right} of {count}",
    ]


def asking(user: str, *texts: str) -> Json:
    roles = ("user", "assistant")
    messages = [{"role": roles[at % 2], "content": text} for at, text in enumerate(texts)]
    return {"model": "small", "user": user, "messages": messages, "stream": True}


async def complete(http: httpx.AsyncClient, base: str, body: Json) -> Answered:
    started, first, text = time.perf_counter(), 0.0, ""
    async with http.stream("POST", f"{base}/v1/chat/completions", json=body) as answer:
        async for event in event_data(answer.raise_for_status().aiter_bytes()):
            if event != "[DONE]":
                text += from_json(event)["choices"][0]["delta"].get("content", "")
                first = first or (time.perf_counter() - started if text else 0)
    return Answered(first * 1000, text, answer.headers.get("x-earlyfill"))
