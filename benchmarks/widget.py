"""The wait in the widget, in Chromium, on the browser's clock."""

import asyncio
import random

from playwright.async_api import Page, async_playwright
from transformers import AutoTokenizer

from earlyfill.bench.summary import Percentiles
from earlyfill.bench.target import Target, start_server
from earlyfill.text import filler

from .loopback import find_program
from .page import table, wait
from .run import SMALL_MODEL, Run

_FILE_TOKENS = 1500
_QUESTION = "What is this file about?"
_KEY_MS, _ENTER_SECONDS = 150, 0.3
_LISTEN = """() => {
  addEventListener("earlyfill-status", ({ detail }) => { window.last = detail });
  addEventListener("earlyfill-turn", ({ detail }) => { window.turn = detail });
}"""


def attached_file(run: Run) -> str:
    tokenizer = AutoTokenizer.from_pretrained(SMALL_MODEL)
    words = (filler(_FILE_TOKENS, random.Random(seed)) for seed in range(run.capped(8)))
    files = [str(tokenizer.decode(tokenizer.encode(each)[:_FILE_TOKENS])) for each in words]
    with start_server([f"--model={SMALL_MODEL}", "--temperature=0", "--max-tokens=32"]) as server:
        found = asyncio.run(_in_each_mode(server, files))
    off, rows = Percentiles.of(ms for ms, _ in found["off"]), []
    for mode, turns in found.items():
        same = sum(ours[1] == theirs[1] for ours, theirs in zip(turns, found["off"], strict=True))
        waits = wait(Percentiles.of(ms for ms, _ in turns), off)
        rows.append([mode, waits, "" if mode == "off" else f"{same} of {len(turns)}"])
    return table(["mode", "first text", "same reply"], rows)


async def _in_each_mode(server: Target, files: list[str]) -> dict[str, list[tuple[float, str]]]:
    found: dict[str, list[tuple[float, str]]] = {"off": [], "prefill": [], "draft": []}
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=find_program("chromium"))
        for text in files:
            for mode, turns in found.items():
                async with await browser.new_page() as page:
                    await page.goto(server.base)
                    turns.append(await _ask_about(page, mode, text))
        await browser.close()
    return found


async def _ask_about(page: Page, mode: str, text: str) -> tuple[float, str]:
    await page.evaluate(_LISTEN)
    await page.locator("earlyfill-chat").evaluate(
        "(it, mode) => it.setAttribute('mode', mode)", mode
    )
    await page.locator("input[type=file]").set_input_files(
        {"name": "notes.txt", "mimeType": "text/plain", "buffer": text.encode()}
    )
    if mode != "off":
        await page.wait_for_function(f"() => window.last?.prefilled_tokens >= {_FILE_TOKENS}")
    await page.get_by_role("textbox").press_sequentially(_QUESTION, delay=_KEY_MS)
    await asyncio.sleep(_ENTER_SECONDS - _KEY_MS / 1000)
    await page.keyboard.press("Enter")
    turn = await (await page.wait_for_function("() => window.turn")).json_value()
    return turn["timings"]["firstTextMs"], turn["reply"]
