"""This measures the wait for a function that takes a second to its first text, like an agent."""

import asyncio
import sys
from collections.abc import AsyncGenerator

from earlyfill import Options, Request, Settings, create_app
from earlyfill.api.listener import create_server
from earlyfill.bench.replay import Contender, replay, warm_up
from earlyfill.bench.summary import summarise
from earlyfill.bench.target import Target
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


if __name__ == "__main__":
    settings = Settings(mode="draft", store="memory", port=int(sys.argv[1]))
    create_server(create_app(settings, backend=agent), settings).run([listen(settings)])
