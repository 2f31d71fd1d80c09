"""This module measures earlyfill in front of llama-server and Ollama, all on one machine."""

import asyncio
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median
from typing import NamedTuple

import httpx

from earlyfill import Options
from earlyfill.bench.replay import Contender
from earlyfill.bench.target import Target, start_server

from .llama_server import start_llama_server
from .ollama import start_ollama
from .page import number, table
from .run import SMALL_MODEL, Kind, Run
from .waits import compare

_MODEL = "smol"
_QUESTION = "What is the capital of France?"
_A_LINE = Options(temperature=0, max_tokens=16)
_TRACES: dict[Kind, int] = {"paste": 8}
_CALLS = 50


class _Engine(NamedTuple):
    name: str
    backend: str
    urls: tuple[str, str]  # for each mode, so that neither finds the other's message in RAM

    @contextmanager
    def modes(self) -> Iterator[list[Contender]]:
        flags = [f"--backend={self.backend}", f"--model={_MODEL}"]
        off, draft = (start_server([*flags, f"--backend-url={each}"]) for each in self.urls)
        with off as baseline, draft as server:
            yield [Contender("off", "off", baseline), Contender("draft", "draft", server)]


def measure(run: Run) -> str:
    with start_ollama() as ollama, start_ollama() as second:
        for each in (ollama, second):
            each.create(_MODEL, SMALL_MODEL, "float16")
        engine = _Engine("Ollama", "ollama", (ollama.url, second.url))
        rows = [_alone(run, engine)]
        gguf = ollama.gguf(_MODEL)
        with start_llama_server(gguf) as one, start_llama_server(gguf) as other:
            rows.append(_alone(run, _Engine("llama-server", "llama-server", (one.url, other.url))))
    kinds = [f"{run.capped(count)} of {kind}" for kind, count in _TRACES.items()]
    return table(["engine", *kinds, "what `off` adds to a direct call"], rows)


def _alone(run: Run, engine: _Engine) -> list[str]:
    cells = [engine.name]
    with engine.modes() as contenders:
        for kind, count in _TRACES.items():
            report = compare(contenders, run.traces(kind, count), _A_LINE)
            run.save(f"{engine.backend}-{kind}", report)
            off, draft = (each.first_text_ms.p50 for each in report.modes.values())
            cells.append(f"{number(off)} → {number(draft)} ({number(off / draft)}×)")
        added = asyncio.run(_overhead_ms(engine, contenders[0].target, run.capped(_CALLS)))
    return [*cells, number(added)]


async def _overhead_ms(engine: _Engine, server: Target, calls: int) -> float:
    body = {"model": _MODEL, "messages": [{"role": "user", "content": _QUESTION}], "stream": True}
    if engine.backend == "ollama":
        path, body = "/api/chat", body | {"options": {"temperature": 0, "num_predict": 2}}
    else:
        path, body = "/v1/chat/completions", body | {"temperature": 0, "max_tokens": 2}

    async def directly(http: httpx.AsyncClient) -> float:
        started, times = time.perf_counter(), []
        async with http.stream("POST", engine.urls[0] + path, json=body) as answer:
            async for line in answer.raise_for_status().aiter_lines():
                event = json.loads(line[line.index("{") :]) if "{" in line else {}
                piece = event.get("message") or (event.get("choices") or [{}])[0].get("delta", {})
                times += [time.perf_counter()] if piece.get("content") else []
        return times[0] - started

    async def through_earlyfill() -> float:
        async with server.connect("off", Options(temperature=0, max_tokens=2)) as chat:
            started = time.perf_counter()
            times = [time.perf_counter() async for _ in await chat.submit(_QUESTION)]
            await chat.delete()
        return times[0] - started

    async with httpx.AsyncClient(trust_env=False, timeout=None) as http:
        pairs = [(await directly(http), await through_earlyfill()) for _ in range(calls + 3)][3:]
    return median(through - direct for direct, through in pairs) * 1000
