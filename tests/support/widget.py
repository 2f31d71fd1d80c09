"""The widget in a browser, as a test sees it."""

import json
from pathlib import Path

from playwright.async_api import expect

ROOT = Path(__file__).parents[2]
CHAT = "document.querySelector('earlyfill-chat').chat"


class Widget:
    def __init__(self, page):
        self.page = page
        self.sent = []  # every frame that left the browser
        self.element = page.locator("earlyfill-chat")
        self.chats = page.locator("[part=chat]")
        self.files = page.locator("[part=files] li")
        self.box = page.locator("earlyfill-chat textarea")
        self.asked = page.locator("[part~=user]")
        self.replies = page.locator("[part~=reply]")
        self.problem = page.locator("[part=problem]")
        page.on("websocket", lambda socket: socket.on("framesent", self._note))

    def _note(self, frame):
        self.sent.append(json.loads(frame))

    async def open(self, url):
        await self.page.goto(url)
        await self.until("chat?.state === 'ready'")
        return self

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    async def until(self, condition):
        await self.page.wait_for_function(f"() => {{ const chat = {CHAT}; return {condition} }}")

    async def read(self, path):
        return await self.page.evaluate(f"{CHAT}.{path}")

    async def send(self, text):
        await self.box.fill(text)
        await self.box.press("Enter")

    async def turn(self, text):
        await self.send(text)
        await expect(self.asked.last).to_have_text(text)
        await self.until("!chat.busy")

    def frames(self, type):
        return [frame for frame in self.sent if frame["type"] == type]

    def servers_box(self):
        """What the `input` frames add up to. Python's slices count code points."""
        box = ""
        for frame in self.frames("input"):
            box = box[: frame["keep"]] + frame["text"]
        return box


def host_page(site, server, body):
    script = f'<script type="module" src="{server.http}/earlyfill.js"></script>'
    (site.folder / "index.html").write_text(f"<!doctype html>{body}{script}")


async def everything(page):
    """All text in the widget, seen or not, and in the browser's storage."""
    return await page.locator("earlyfill-chat").evaluate(
        """({ shadowRoot }) => JSON.stringify([shadowRoot.textContent,
             shadowRoot.querySelector("textarea").value, sessionStorage, localStorage])"""
    )


async def axe_violations(page):
    await page.evaluate((ROOT / "frontend/node_modules/axe-core/axe.min.js").read_text())
    found = await page.evaluate("axe.run({preload: false})")
    return [(each["id"], [node["html"] for node in each["nodes"]]) for each in found["violations"]]
