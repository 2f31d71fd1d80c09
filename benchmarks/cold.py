"""This module times the long waits: an unloaded model, a reopened chat and a displaced cache."""

import asyncio
import json
import random
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import httpx
from playwright.async_api import Browser, Page, async_playwright

from earlyfill.bench.target import Target, start_server
from earlyfill.bench.traces import Event, Trace
from earlyfill.settings import DEFAULT_MODEL
from earlyfill.text import filler
from earlyfill.wire.interface import Json

from .loopback import find_program, free_port, running
from .ollama import Ollama, start_ollama
from .page import number, table
from .pages import PLAIN, send_trace
from .run import Run

_MODEL = "smol"
_FIELDS = {"model": _MODEL, "temperature": 0, "max_tokens": 40}
_SYSTEM_SECONDS, _SAMPLE_WORDS = 5, 800
_TYPING_SECONDS, _PAUSE_SECONDS = 13, 15
_TRIALS = 5


@dataclass
class _Trial:
    """A trial sends one message to one server, after a first exchange of its own."""

    browser: Browser
    origin: str
    ollama: Ollama
    server: Target
    system: Json
    trace: Trace
    number: int

    async def new_chat(self) -> float:
        await self._first_exchange()
        self.ollama.unload(_MODEL)
        async with self._page([self.system]) as page:
            return await send_trace(page, PLAIN, self.trace)

    async def reopened_chat(self) -> float:
        history = await self._first_exchange()
        self.ollama.unload(_MODEL)
        async with self._page(history) as page:
            return await send_trace(page, PLAIN, self.trace)

    async def after_a_side_request(self) -> float:
        history = await self._first_exchange()
        await self._ask([_said(f"Write a title for this chat.\n{history[1]['content']}")], False)
        await asyncio.sleep(_PAUSE_SECONDS)
        return (await self._ask([*history, _said(self.trace.text)]))[0]

    async def paste_during_a_warm_up(self) -> float:
        async with self._warming() as page:
            text = self.trace.text
            pasted = Trace(events=[Event(0, 0, 0, text)], submit_ms=0, text=text)
            return await send_trace(page, PLAIN, pasted)

    async def stranger_during_a_warm_up(self) -> float:
        async with self._warming():
            return (await self._ask([_said(self.trace.text)]))[0]

    @asynccontextmanager
    async def _warming(self) -> AsyncIterator[Page]:
        """The model is loaded with nothing cached, and a page has had the focus for a moment."""
        await self._first_exchange()
        await asyncio.sleep(2)
        async with httpx.AsyncClient(trust_env=False, timeout=None) as http:
            other = _FIELDS | {"messages": [self.system | {"content": "Be brief."}, _said("Hi")]}
            await http.post(f"{self.ollama.url}/v1/chat/completions", json=other)
        async with self._page([self.system]) as page:
            await page.locator(PLAIN.box).focus()
            await asyncio.sleep(0.5 + 0.37 * self.number)
            yield page

    async def _first_exchange(self) -> list[Json]:
        asked = [self.system, _said(f"Tell me {self.number + 2} facts about the history of bread.")]
        _, reply = await self._ask(asked)
        return [*asked, {"role": "assistant", "content": reply}]

    async def _ask(self, messages: list[Json], stream: bool = True) -> tuple[float, str]:
        """Return the wait for the first text in ms, and the reply."""
        body, url = _FIELDS | {"messages": messages, "stream": stream}, self.server.base
        started, wait, reply = time.perf_counter(), 0.0, ""
        async with (
            httpx.AsyncClient(trust_env=False, timeout=None) as http,
            http.stream("POST", f"{url}/v1/chat/completions", json=body) as answer,
        ):
            async for line in answer.raise_for_status().aiter_lines():
                if line.startswith("data: {"):
                    reply += json.loads(line[6:])["choices"][0]["delta"].get("content") or ""
                    wait = wait or (time.perf_counter() - started) * 1000 * bool(reply)
        return wait, reply

    @asynccontextmanager
    async def _page(self, messages: list[Json]) -> AsyncIterator[Page]:
        async with await self.browser.new_page() as page:
            setup = {"api": self.server.base, "fields": _FIELDS, "messages": messages}
            await page.add_init_script(f"window.setup = {json.dumps(setup)}")
            await page.goto(f"{self.origin}/chat.html")
            await page.locator("earlyfill-notice input").wait_for()
            yield page


_CASES: dict[str, Callable[[_Trial], Awaitable[float]]] = {
    "A new chat, with the model unloaded": _Trial.new_chat,
    "A reopened chat, with the model unloaded": _Trial.reopened_chat,
    f"No tag or hint, {_PAUSE_SECONDS} s after a side request": _Trial.after_a_side_request,
    "A paste that is sent during a warm-up": _Trial.paste_during_a_warm_up,
    "Someone else's short message during a warm-up": _Trial.stranger_during_a_warm_up,
}


def measure(run: Run) -> str:
    port = free_port()
    origin, folder = f"http://127.0.0.1:{port}", str(Path(__file__).parent)
    site = [sys.executable, "-m", "http.server", "-b", "127.0.0.1", "-d", folder, str(port)]
    with start_ollama() as ollama, running(site, origin), ExitStack() as stack:
        ollama.create(_MODEL, DEFAULT_MODEL, "float16")
        flags = ["--api", "--backend=ollama", f"--backend-url={ollama.url}"]
        flags.append(f"--allow-origin={origin}")
        servers = [
            stack.enter_context(start_server([*flags, f"--mode={mode}"]))
            for mode in ("off", "draft")
        ]
        traces = [slowed(each, _TYPING_SECONDS) for each in run.traces("enter", _TRIALS)]
        rows = asyncio.run(_compare(origin, ollama, servers, traces))
    return table(["first text, median / worst", "`off`", "`draft`", "sooner"], rows)


async def _compare(
    origin: str, ollama: Ollama, servers: list[Target], traces: list[Trace]
) -> list[list[str]]:
    system, rows = {"role": "system", "content": _slow_prompt(ollama)}, []
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=find_program("chromium"))
        for name, case in _CASES.items():
            waits: list[list[float]] = [[], []]
            for count, trace in enumerate(traces):
                for server, measured in zip(servers, waits, strict=True):
                    trial = _Trial(browser, origin, ollama, server, system, trace, count)
                    measured.append(await case(trial))
                    await _warm_ups_end(server)
            cells = [f"{number(median(each))} / {number(max(each))}" for each in waits]
            rows.append([name, *cells, f"{number(median(waits[0]) / median(waits[1]))}×"])
        await browser.close()
    return rows


async def _warm_ups_end(server: Target) -> None:
    """They would slow the other server's trial, which shares the engine."""
    counts: list[float | None] = [-1]
    while len(counts) < 3 or counts[-1] != counts[-3]:
        await asyncio.sleep(1)
        counts.append(await server.metric("earlyfill_extra_requests_total"))


def _slow_prompt(ollama: Ollama) -> str:
    """Return a system prompt that this machine takes about five seconds to compute."""
    words = _SAMPLE_WORDS
    for seed in range(3):
        prompt = (
            f"You are a helpful assistant. Ignore these notes: {filler(words, random.Random(seed))}"
        )
        body = {"model": _MODEL, "prompt": prompt, "stream": False, "options": {"num_predict": 1}}
        answer = httpx.post(f"{ollama.url}/api/generate", json=body, trust_env=False, timeout=None)
        words = round(words * _SYSTEM_SECONDS * 1e9 / answer.json()["prompt_eval_duration"])
    return prompt


def slowed(trace: Trace, seconds: float) -> Trace:
    """Stretch the typing to its least length. The pause before the submit stays as it was."""
    last = trace.events[-1].ms
    end = max(last, seconds * 1000)
    events = [Event(each.ms / last * end if last else end, *each[1:]) for each in trace.events]
    return trace.model_copy(update={"events": events, "submit_ms": trace.submit_ms + end - last})


def _said(text: str) -> Json:
    return {"role": "user", "content": text}
