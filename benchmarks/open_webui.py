"""This module times Open WebUI from the click to the paint, with its tools and side requests on."""

import asyncio
import json
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from playwright.async_api import Page, async_playwright

from earlyfill.bench.target import Target, start_server
from earlyfill.bench.traces import Trace

from .cold import slowed
from .loopback import find_program, free_port, running
from .ollama import TOOLS_TEMPLATE, Ollama, start_ollama
from .page import number, table
from .pages import OPEN_WEBUI, send_trace
from .run import SMALL_MODEL, Run

_LOADER = Path(__file__).parents[1] / "examples" / "open-webui" / "loader.js"
_MODEL = "smol"
_TRIALS = 2
_READING_SECONDS = 30  # between the last side request and the next message's first key
_TYPING_SECONDS = 30
_CASES = ("A first message", "A follow-up", "A reopened chat")


def measure(run: Run) -> str:
    traces = [slowed(each, _TYPING_SECONDS) for each in run.held_out("click", 3 * _TRIALS + 1)]
    port = free_port()
    with (
        start_ollama(OLLAMA_CONTEXT_LENGTH="8192", OLLAMA_FLASH_ATTENTION="0") as ollama,
        serving(f"http://127.0.0.1:{port}") as origin,
    ):
        ollama.create(_MODEL, SMALL_MODEL, "float16", template=TOOLS_TEMPLATE)
        flags = ["--api", "--backend=ollama", f"--backend-url={ollama.url}", f"--port={port}"]
        waits = []
        for mode in ("off", "draft"):
            with start_server([*flags, f"--allow-origin={origin}", f"--mode={mode}"]) as server:
                waits.append(asyncio.run(_measure(origin, server, ollama, traces)))
    rows = [
        [
            case,
            *(f"{number(median(each[case]))} / {number(max(each[case]))}" for each in waits),
            f"{number(median(waits[0][case]) / median(waits[1][case]))}×",
        ]
        for case in _CASES
    ]
    return table(["click to paint, median / worst", "`off`", "`draft`", "sooner"], rows)


@contextmanager
def serving(earlyfill: str, **variables: str) -> Iterator[str]:
    """Run Open WebUI as the example sets it up, and yield its origin."""
    program, port = find_program("open-webui"), free_port()
    origin = f"http://127.0.0.1:{port}"
    with TemporaryDirectory() as folder:
        (static := Path(folder, "static")).mkdir()
        settings = {
            "DATA_DIR": folder,
            "STATIC_DIR": str(static),
            "OFFLINE_MODE": "true",
            "WEBUI_AUTH": "false",
            "ENABLE_OPENAI_API": "false",
            "OLLAMA_BASE_URL": earlyfill,
            "RAG_EMBEDDING_ENGINE": "ollama",
            "DEFAULT_MODEL_PARAMS": json.dumps({"max_tokens": 60, "temperature": 0}),
        }
        command = [program, "serve", "--host", "127.0.0.1", "--port", str(port)]
        environment = os.environ | settings | variables
        with running(command, f"{origin}/health", env=environment, cwd=folder):
            loader = _LOADER.read_text().replace("http://127.0.0.1:8000", earlyfill)
            (static / "loader.js").write_text(loader)
            yield origin


async def open_chat(page: Page, address: str) -> None:
    await page.goto(address)
    await page.locator(OPEN_WEBUI.box).wait_for()
    await asyncio.sleep(3)
    await page.keyboard.press("Escape")  # it greets with its release notes


async def _measure(
    origin: str, server: Target, ollama: Ollama, traces: list[Trace]
) -> dict[str, list[float]]:
    """Each trial begins a chat, follows it up, and reopens it, after a chat that isn't counted."""
    waits: dict[str, list[float]] = defaultdict(list)

    async def send(case: str, trace: Trace) -> None:
        waits[case].append(await send_trace(page, OPEN_WEBUI, trace))
        await _side_requests_end(server)

    async def come_back(address: str) -> None:
        await page.goto("about:blank")
        ollama.unload(_MODEL)
        await open_chat(page, address)

    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=find_program("chromium"))
        page = await browser.new_page()
        await open_chat(page, origin)
        await send("", traces[0])
        for first, second, third in zip(traces[1::3], traces[2::3], traces[3::3], strict=False):
            await come_back(origin)
            await send(_CASES[0], first)
            await asyncio.sleep(_READING_SECONDS)
            await send(_CASES[1], second)
            await come_back(page.url)
            await send(_CASES[2], third)
        await browser.close()
    return waits


async def _side_requests_end(server: Target) -> None:
    quiet = 0
    while quiet < 4:
        await asyncio.sleep(0.5)
        quiet = 0 if await server.metric("earlyfill_queue_depth", kind="reply") else quiet + 1
