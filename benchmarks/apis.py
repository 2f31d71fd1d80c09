"""This module measures each of the four APIs in front of a real Ollama: a miss, and a hint."""

import asyncio
import time
from collections.abc import Callable
from statistics import median

import httpx

from earlyfill.bench.summary import Percentiles
from earlyfill.bench.target import Target, start_server
from earlyfill.bench.traces import Trace
from earlyfill.wire import WIRES
from earlyfill.wire.interface import Json, Wire

from .ollama import start_ollama
from .page import number, table, wait
from .run import SMALL_MODEL, Run

_TRACES, _MISSES, _TOKENS = 10, 150, 16
_FIELDS: dict[str, Callable[[int], Json]] = {
    "/v1/chat/completions": lambda tokens: {"max_tokens": tokens, "temperature": 0},
    "/v1/responses": lambda tokens: {"max_output_tokens": tokens, "temperature": 0, "store": False},
    "/v1/messages": lambda tokens: {"max_tokens": tokens, "temperature": 0},
    "/api/chat": lambda tokens: {"options": {"num_predict": tokens, "temperature": 0}},
}


def measure(run: Run) -> str:
    traces, misses = run.held_out("click", _TRACES), run.capped(_MISSES)
    with start_ollama() as ollama:
        ollama.create("smol", SMALL_MODEL, "float16")
        with start_server(["--api", "--backend=ollama", f"--backend-url={ollama.url}"]) as server:
            rows = [asyncio.run(_row(wire, ollama.url, server, traces, misses)) for wire in WIRES]
    return table(["API", "a miss adds", "directly", "with hints", "adopted"], rows)


def request_for(wire: Wire, text: str, tokens: int = _TOKENS) -> Json:
    fields = {"model": "smol", "stream": True, **_FIELDS[wire.path](tokens)}
    return wire.with_turns(fields, [{"role": "user", "content": text}])


async def _row(wire: Wire, url: str, server: Target, traces: list[Trace], misses: int) -> list[str]:
    async def first_text(base: str, body: Json) -> tuple[float, str | None]:
        started, reader, times = time.perf_counter(), wire.reader(), []
        async with http.stream("POST", base + wire.path, json=body) as answer:
            kind = answer.raise_for_status().headers["content-type"]
            async for data in wire.events(body, kind, answer.aiter_bytes()):
                times += [time.perf_counter()] * bool(reader.push(data))
        return (times[0] - started) * 1000, answer.headers.get("x-earlyfill")

    async with httpx.AsyncClient(trust_env=False, timeout=None) as http:
        body, added = request_for(wire, "Why is the sky blue?", tokens=2), []
        for count in range(misses):
            bases = [url, server.base][:: 1 if count % 2 else -1]
            waits = {base: (await first_text(base, body))[0] for base in bases}
            added.append(waits[server.base] - waits[url])
        # All direct requests come first, or each would find its hints' text in the cache.
        direct = [(await first_text(url, request_for(wire, each.text)))[0] for each in traces]
        hinted = []
        for trace in traces:
            started = time.perf_counter()
            for ms, box in trace.boxes():
                await asyncio.sleep(started + ms / 1000 - time.perf_counter())
                await http.post(server.base + wire.hints_path, json=request_for(wire, box))
            await asyncio.sleep(started + trace.submit_ms / 1000 - time.perf_counter())
            hinted.append(await first_text(server.base, request_for(wire, trace.text)))
    baseline, adopted = Percentiles.of(direct), sum(each == "draft" for _, each in hinted)
    with_hints = wait(Percentiles.of(ms for ms, _ in hinted), baseline)
    return [
        f"`{wire.path}`",
        number(median(added)),
        wait(baseline),
        with_hints,
        f"{adopted} of {len(traces)}",
    ]
