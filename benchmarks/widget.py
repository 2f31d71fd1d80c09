"""This module measures the wait in the widget, in Chromium and on the browser's clock."""

import asyncio
import random
import time
from collections.abc import Iterator
from typing import NamedTuple

from playwright.async_api import Page, async_playwright
from transformers import AutoTokenizer

from earlyfill.bench.network import delayed
from earlyfill.bench.summary import Percentiles
from earlyfill.bench.target import Target, start_server
from earlyfill.bench.traces import Event, Trace
from earlyfill.text import filler

from .loopback import find_program
from .page import table, wait
from .pages import type_trace
from .run import ROUND_TRIP_MS, SMALL_MODEL, Kind, Run

_FILE_TOKENS = 1500
_QUESTION = "What is this file about?"
_KEY_MS, _ENTER_SECONDS = 150, 0.3
_LISTEN = """() => {
  addEventListener("earlyfill-status", ({ detail }) => { window.last = detail });
  addEventListener("earlyfill-turn", ({ detail }) => { window.turn = detail });
}"""
_CONNECT = """(widget, mode) => new Promise(resolve => {
  widget.setAttribute("mode", mode);
  widget.chat.on("ready", resolve);
})"""
_TIME_THE_DOM = """widget => {
  let pressed;
  for (const type of ["keydown", "click"]) {
    addEventListener(type, ({ timeStamp }) => { pressed = timeStamp }, { capture: true });
  }
  new MutationObserver((_, observer) => {
    if (!widget.shadowRoot.querySelector("[part~=reply]")?.textContent.trim()) return;
    window.inPageMs = performance.now() - pressed;
    observer.disconnect();
  }).observe(widget.shadowRoot, { subtree: true, childList: true });
  window.ended = new Promise(resolve => widget.chat.on("turn", resolve));
}"""


class _Seen(NamedTuple):
    waits: tuple[float, float, float]  # to text in the DOM, its paint, and the first line's
    reply: str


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


def behind_a_network(run: Run) -> str:
    flags = [f"--model={SMALL_MODEL}", "--temperature=0", "--max-tokens=48"]
    rows: list[list[str]] = []
    with (
        start_server(flags) as plain,
        start_server([*flags, "--send-drafts"]) as ahead,
        delayed(plain, ROUND_TRIP_MS) as far,
        delayed(ahead, ROUND_TRIP_MS) as far_ahead,
    ):
        pages = {
            "off": (far, "off"),
            "draft": (far, "draft"),
            "draft, sent ahead": (far_ahead, "draft"),
        }
        for kind in ("click", "enter"):
            traces = run.held_out(kind, 24)
            before = _shown_drafts(ahead)
            found = asyncio.run(_on_each_page(pages, traces, kind))
            kept, withdrawn = map(int.__sub__, _shown_drafts(ahead), before)
            rows += _rows(f"{len(traces)} of {kind}", found, f"{kept} / {withdrawn}")
    headings = ["typing", "mode", "in the page", "painted", "first 60 characters painted"]
    return table([*headings, "drafts kept / withdrawn", "same reply"], rows)


def _shown_drafts(server: Target) -> tuple[int, int]:
    name = "earlyfill_shown_drafts_total"
    shown, kept = (
        int(asyncio.run(server.metric(name, **labels)) or 0) for labels in ({}, {"outcome": "kept"})
    )
    return kept, shown - kept


def _rows(typing: str, found: dict[str, list[_Seen]], drafts: str) -> Iterator[list[str]]:
    def waits(name: str) -> list[Percentiles]:
        return [Percentiles.of(seen.waits[at] for seen in found[name]) for at in range(3)]

    for name, turns in found.items():
        is_ahead = name.endswith("ahead")
        bases = waits("draft") if is_ahead else [None] * 3
        same = sum(a.reply == b.reply for a, b in zip(turns, found["off"], strict=True))
        replies = "" if name == "off" else f"{same} of {len(turns)}"
        yield [typing, name, *map(wait, waits(name), bases), drafts * is_ahead, replies]


async def _on_each_page(
    pages: dict[str, tuple[Target, str]], traces: list[Trace], kind: Kind
) -> dict[str, list[_Seen]]:
    found: dict[str, list[_Seen]] = {name: [] for name in pages}
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=find_program("chromium"))
        for trace in traces:
            for name, (server, mode) in pages.items():
                async with await browser.new_page() as page:
                    await page.goto(f"http://127.0.0.1:{server.relay_port}")
                    found[name].append(await _send(page, mode, trace, kind))
        await browser.close()
    return found


async def _send(page: Page, mode: str, trace: Trace, kind: Kind) -> _Seen:
    """Send a trace as the first message of a page that has just loaded."""
    widget = page.locator("earlyfill-chat")
    await widget.evaluate(_CONNECT, mode)
    await widget.evaluate(_TIME_THE_DOM)
    if mode == "off":  # the typing changes nothing, but the page and the server should be idle
        trace = trace.model_copy(update={"events": [Event(0, 0, 0, trace.text)], "submit_ms": 1000})
    submit_at = await type_trace(page, page.get_by_role("textbox"), trace)
    button = await page.locator("[part~=send]").bounding_box() if kind == "click" else None
    await asyncio.sleep(submit_at - time.perf_counter())
    if button:
        await page.mouse.click(
            button["x"] + button["width"] / 2, button["y"] + button["height"] / 2
        )
    else:
        await page.keyboard.press("Enter")
    turn = await page.evaluate("window.ended")
    timings = turn["timings"]
    waits = await page.evaluate("window.inPageMs"), timings["firstTextMs"], timings["firstLineMs"]
    return _Seen(waits, turn["reply"])
