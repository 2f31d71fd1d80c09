"""This module types traces into a third-party chat page in Chromium, and times what it shows."""

import asyncio
import time
from typing import NamedTuple

from playwright.async_api import Locator, Page

from earlyfill.bench.traces import Trace

# From the click to the frame in which the page has a further reply with text in it.
_TIME_THE_REPLY = """selector => {
  const replies = () => [...document.querySelectorAll(selector)].filter(r => r.textContent.trim());
  const last = () => replies().at(-1)?.textContent;  // Open WebUI keeps only a few on the page
  const [before, lastBefore] = [replies().length, last()];
  window.replyWait = new Promise(resolve => addEventListener("click", click => {
    const look = () => replies().length > before || last() !== lastBefore
      ? resolve(performance.now() - click.timeStamp) : requestAnimationFrame(look);
    look();
  }, { capture: true, once: true }));
}"""


class ChatPage(NamedTuple):
    """These selectors find the parts of an application's chat page."""

    box: str
    send: str
    reply: str
    busy: str  # there only while a reply is being written


PLAIN = ChatPage("#box", "#send", ".assistant", ".busy")  # chat.html
GRADIO = ChatPage(
    "textarea[data-testid=textbox]", "button.submit-button", "[data-testid=bot]", ".stop-button"
)
OPEN_WEBUI = ChatPage(
    "#chat-input",
    "#send-message-button",
    "#response-content-container .markdown-prose",
    "[aria-label=Stop]",
)


async def send_trace(page: Page, parts: ChatPage, trace: Trace) -> float:
    """Send a trace, await the whole reply, and return the wait for its first text in ms."""
    submit_at = await type_trace(page, page.locator(parts.box), trace)
    await page.evaluate(_TIME_THE_REPLY, parts.reply)
    await asyncio.sleep(submit_at - time.perf_counter())
    await page.locator(parts.send).click(force=True)
    wait: float = await asyncio.wait_for(page.evaluate("window.replyWait"), 300)
    await page.locator(parts.busy).wait_for(state="hidden", timeout=300_000)
    return wait


async def type_trace(page: Page, field: Locator, trace: Trace) -> float:
    """Type a trace into the field, and return the `time.perf_counter` time at which to send it."""
    await field.focus()
    started, before = time.perf_counter(), ""
    for ms, box in trace.boxes():
        await asyncio.sleep(started + ms / 1000 - time.perf_counter())
        if box.startswith(before):
            await page.keyboard.insert_text(box[len(before) :])
        elif box == before[:-1]:
            await page.keyboard.press("Backspace")
        else:
            await page.keyboard.press("ControlOrMeta+a")
            await (page.keyboard.insert_text(box) if box else page.keyboard.press("Backspace"))
        before = box
    return started + trace.submit_ms / 1000
