"""This module times a Gradio chat with our script tag, from the click to the text."""

import asyncio
import sys
from pathlib import Path

from playwright.async_api import Page, async_playwright

from earlyfill.bench.summary import Percentiles
from earlyfill.bench.target import Target
from earlyfill.bench.traces import Trace

from .loopback import find_program, free_port, running
from .page import table, wait
from .pages import GRADIO, ChatPage, send_trace
from .proxy import SERVICE_SECONDS, before_a_service
from .run import Run

_EXAMPLES = Path(__file__).parents[1] / "examples"
_TRACES = 18
_CHAT_MESSAGES = 6  # the first of each ties the socket, and isn't counted


def gradio(run: Run) -> str:
    port = free_port()
    origin = f"http://127.0.0.1:{port}"
    with before_a_service(SERVICE_SECONDS, f"--allow-origin={origin}") as (_, server):
        script = _example("gradio/gradio_chat.py", server).replace("=7860", f"={port}")
        with running([sys.executable, "-c", script], origin):
            return asyncio.run(_measure(origin, GRADIO, server, run.traces("click", _TRACES)))


def _example(name: str, server: Target) -> str:
    return (_EXAMPLES / name).read_text().replace("http://127.0.0.1:8000", server.base)


async def _measure(origin: str, parts: ChatPage, server: Target, traces: list[Trace]) -> str:
    """Type each chat twice: once with the notice's switch off, and once with it on."""
    waits: dict[bool, list[float]] = {False: [], True: []}
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=find_program("chromium"))
        page = await browser.new_page()
        for start in range(0, len(traces), _CHAT_MESSAGES):
            for sharing, measured in waits.items():
                await _open_chat(page, origin, parts, sharing)
                chat = traces[start : start + _CHAT_MESSAGES]
                measured += [await _send(page, parts, trace, sharing) for trace in chat][1:]
        await browser.close()
    adopted = await server.metric("earlyfill_completions_total", outcome="draft") or 0
    extra = await server.metric("earlyfill_extra_requests_total") or 0
    off, on, count = Percentiles.of(waits[False]), Percentiles.of(waits[True]), len(waits[True])
    row = [
        f"{count} of click",
        wait(off),
        wait(on, off),
        f"{adopted / count:.0%}",
        f"{extra / count:.1f}",
    ]
    return table(
        ["typing", "switch off", "switch on", "adopted", "extra requests for a message"], [row]
    )


async def _open_chat(page: Page, origin: str, parts: ChatPage, sharing: bool) -> None:
    await page.goto(origin)
    await page.locator(parts.box).wait_for()
    await asyncio.sleep(3)
    await page.locator("earlyfill-notice input").set_checked(sharing)


async def _send(page: Page, parts: ChatPage, trace: Trace, sharing: bool) -> float:
    if not sharing:  # the typing changes nothing then
        pasted = {"events": [(0, 0, 0, trace.text)], "submit_ms": 1000}
        trace = Trace.model_validate(trace.model_dump() | pasted)
    return await send_trace(page, parts, trace)
