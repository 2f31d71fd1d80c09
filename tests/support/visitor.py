"""A page with the tag, without a browser, and its application's history of the chat."""

import asyncio
import json
import random
import re
import zlib
from contextlib import asynccontextmanager

from earlyfill.proxy.screen import Screen
from tests.support.application import asking, said
from tests.support.servers import eventually


def screen_of(*texts):
    """What the script reports of a page that shows these as plain text."""
    screen = Screen(random.getrandbits(32), "")
    phrases = re.findall(r"[^\W_]+(?: +[^\W_]+)*", "\n".join(texts))
    checksums = (zlib.crc32(each.replace(" ", "").encode()) for each in phrases)
    return Screen(screen.salt, " ".join(map(screen.fingerprint, checksums)))


class Visitor:
    def __init__(self, app, socket, user, editor=False, system=None):
        self.app, self.socket, self.user, self.editor = app, socket, user, editor
        self.system, self.history, self.shown = system, [], []

    async def report(self, type, **fields):
        await self.socket.send(json.dumps({"type": type, **fields}))
        await (await self.socket.ping())
        for _ in range(20):  # the frame has arrived, and these turns of the loop act on it
            await asyncio.sleep(0)

    async def show(self, *texts):
        self.shown += texts
        screen = screen_of("New chat", *self.shown, "Copy", "Send")
        await self.report("screen", **vars(screen), editor=self.editor)

    async def open(self, *turns):
        """Go to another chat."""
        self.history, self.shown = [*turns], []
        await self.report("leave")
        await self.show(*turns)

    async def press_send(self, text):
        await self.report("input", text=text)
        await self.report("send")
        await self.report("emptied")
        await self.show(text)
        await self.settle()

    async def settle(self):
        """Work on a burst of edits may be put off, so wait for it and not for a time."""
        boxes = list(self.app.server.services.speculator._boxes)
        await eventually(lambda: not any(box._planner._waiting for box in boxes))
        await (await self.socket.ping())
        await eventually(lambda: not self.app.metric("queue_depth", kind="typing") or self.is_held)

    @property
    def is_held(self):
        return not self.app.service.flowing.is_set()

    def request(self, text, **fields):
        body = asking(*self.history, text, user=self.user, stream=True)
        body["messages"][:0] = [{"role": "system", "content": self.system}] * bool(self.system)
        return body | fields

    async def complete(self, text, stored=None, **fields):
        answer = await self.app.complete(self.request(text, **fields))
        self.history += [text if stored is None else stored, said(answer)]
        await self.show(said(answer))
        return answer.headers["x-earlyfill"]

    async def say(self, text):
        await self.press_send(text)
        return await self.complete(text)


@asynccontextmanager
async def visitor(app, user=None, origin=None, **page):
    async with app.typing(origin=origin) as socket:
        yield Visitor(app, socket, user, **page)
    assert [frame async for frame in socket] == []  # any would have come before the closing one


def tied(app):
    return app.metric("typing_sockets", state="tied")
