"""This measures the wait for a function that takes a second to its first text, like an agent."""

import asyncio
import sys
import time
from collections.abc import AsyncGenerator

from earlyfill import Options, Request, Settings, Speculator, create_app
from earlyfill.api.listener import create_server
from earlyfill.bench.replay import Contender, replay, warm_up
from earlyfill.bench.summary import Percentiles, summarise
from earlyfill.bench.target import Target
from earlyfill.bench.traces import Trace
from earlyfill.listening import listen

from .loopback import free_port, running
from .page import table, wait
from .run import Kind, Run

_KINDS: tuple[Kind, ...] = ("enter", "click")
_TYPISTS = 20  # the agent only sleeps, so they don't compete, and the run is that much shorter


async def agent(request: Request) -> AsyncGenerator[str]:
    await asyncio.sleep(1)
    await request.submitted()
    for word in f"You asked: {request.messages[-1].text}".split():
        yield f"{word} "
        await asyncio.sleep(0.02)


def measure(run: Run) -> str:
    rows = []
    for kind in _KINDS:  # a server learns how its users send, so each kind gets a new one
        server = Target.at(f"http://127.0.0.1:{(port := free_port())}")
        with running([sys.executable, "-m", __name__, str(port)], f"{server.base}/healthz"):
            rows.append(asyncio.run(_row(run, server, kind)))
    headings = ["typing", "off", "draft", "adopted", "extra runs for a message", "same reply"]
    return table(headings, rows)


async def _row(run: Run, server: Target, kind: Kind) -> list[str]:
    traces = run.held_out(kind)
    modes = [Contender("off", "off", server), Contender("draft", "draft", server)]
    await warm_up(modes, Options())
    before = await server.metric("earlyfill_drafts_total") or 0
    users = max(1, min(_TYPISTS, len(traces) // 3))
    results = {each.name: await replay(each, traces, Options(), users=users) for each in modes}
    drafts = (await server.metric("earlyfill_drafts_total") or 0) - before
    report = summarise(kind, results, users)
    run.save(f"agent-{kind}", report)
    off, draft = report.modes.values()
    return [
        f"{len(traces)} of {kind}",
        wait(off.first_text_ms),
        wait(draft.first_text_ms, off.first_text_ms),
        f"{draft.adoption['whole']:.0%}",
        f"{drafts / len(traces) - draft.adoption['whole']:.1f}",
        f"{draft.same_replies} of {len(traces)}",
    ]


def in_process(run: Run) -> str:
    traces = run.held_out("click")
    rows = [[mode, *asyncio.run(_in_process(traces, mode))] for mode in ("off", "draft")]
    return table(["mode", f"{len(traces)} of click", "within 20 ms"], rows)


async def _in_process(traces: list[Trace], mode: str) -> list[str]:
    async def typist(first: int) -> None:
        box = speculator.box()
        for trace in traces[first::_TYPISTS]:
            started = time.perf_counter()
            for ms, text in trace.boxes():
                await asyncio.sleep(started + ms / 1000 - time.perf_counter())
                box.update(text)
            await asyncio.sleep(started + trace.submit_ms / 1000 - time.perf_counter())
            clicked = time.perf_counter()
            arrivals = [time.perf_counter() async for _ in box.submit(trace.text)]
            waits.append(arrivals[0] - clicked)

    waits: list[float] = []
    async with Speculator(Settings(mode=mode), backend=agent) as speculator:
        await asyncio.gather(*map(typist, range(_TYPISTS)))
    ready = sum(each <= 0.02 for each in waits) / len(waits)
    return [wait(Percentiles.of(1000 * each for each in waits)), f"{ready:.0%}"]


if __name__ == "__main__":
    settings = Settings(mode="draft", store="memory", port=int(sys.argv[1]))
    create_server(create_app(settings, backend=agent), settings).run([listen(settings)])
