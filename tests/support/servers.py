"""Real servers on loopback, and a client that sends raw frames."""

import asyncio
import json
from contextlib import asynccontextmanager

import websockets

from earlyfill import Settings, connect, create_app
from earlyfill.server.listener import address, create_server, listen


class Served:
    def __init__(self, http):
        self.http = http
        self.url = http.replace("http", "ws") + "/ws"

    def connect(self, **arguments):
        return connect(self.url, proxy=None, **arguments)

    @asynccontextmanager
    async def raw(self, greet=True, **hello):
        async with websockets.connect(self.url, proxy=None, max_size=None) as socket:
            wire = Wire(socket)
            if greet:
                await wire.send("hello", protocol=1, **hello)
                wire.ready = await wire.receive()
            yield wire


class Wire:
    def __init__(self, socket):
        self.socket = socket

    async def send(self, type, **fields):
        await self.socket.send(json.dumps({"type": type, **fields}))

    async def receive(self):
        """The next message that isn't a status."""
        while (message := json.loads(await self.socket.recv()))["type"] == "status":
            pass
        return message

    async def until(self, type):
        messages = [await self.receive()]
        while messages[-1]["type"] != type:
            assert messages[-1]["type"] != "error", messages[-1]
            messages.append(await self.receive())
        return messages

    async def turn(self, id, text, **fields):
        await self.send("submit", id=id, text=text, **fields)
        *deltas, done = await self.until("done")
        assert all(delta["text"] and delta["id"] == id for delta in deltas)
        assert "".join(delta["text"] for delta in deltas) == done["text"]
        return done


@asynccontextmanager
async def serve(model, demo=False, **settings):
    settings = Settings(**{"model": model, "port": 0, "device": "cpu", **settings})
    with listen(settings) as listener:
        server = create_server(create_app(settings, demo=demo), settings)
        running = asyncio.create_task(server.serve([listener]))
        await eventually(lambda: server.started)
        try:
            yield Served(address(listener))
        finally:
            server.should_exit = True
            await running


async def eventually(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


async def ask(chat, text, **arguments):
    return await (await chat.submit(text, **arguments)).done()
