"""Real servers on loopback, and a client that sends raw frames."""

import asyncio
import json
import sys
import time
from contextlib import asynccontextmanager
from subprocess import PIPE

import jwt
import uvicorn
import websockets
from starlette.applications import Starlette

from earlyfill import Settings, connect, create_app
from earlyfill.api.listener import _DecliningProtocol, create_server
from earlyfill.launcher.backend import backend_for_one
from earlyfill.listening import address, listen


class Served:
    def __init__(self, http, registry=None, sockets=None):
        self.registry, self.services, self.sockets = (
            registry,
            registry and registry.services,
            sockets,
        )
        self.http = http
        self.url = http.replace("http", "ws") + "/ws"

    def connect(self, **arguments):
        return connect(self.url, proxy=None, **arguments)

    def metric(self, name, **labels):
        return self.services.metrics.registry.get_sample_value(f"earlyfill_{name}", labels) or 0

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
async def serve(model, demo=False, hooks=None, is_for_one=False, **settings):
    settings = Settings(
        **{
            **({"model": model} if model else {}),
            "port": 0,
            "device": "cpu",
            "store": "memory",
            "shutdown_seconds": 0,
            **settings,
        }
    )
    with listen(settings) as listener:
        hooks = {"backend": backend_for_one(settings)} if is_for_one else hooks or {}
        app = create_app(settings, demo=demo, **hooks)
        async with _running(server := create_server(app, settings), listener):
            served = Served(address(listener), app.state.registry, server.server_state.connections)
            served.proxy = app.state.proxy
            yield served


def serve_function(function, hooks=None, **settings):
    return serve(
        "agent", hooks={"backend": function, **(hooks or {})}, **{"mode": "draft", **settings}
    )


@asynccontextmanager
async def _running(server, listener):
    serving = asyncio.create_task(server.serve([listener]))
    await eventually(lambda: server.started)
    try:
        yield
    finally:
        server.should_exit = True
        await serving


async def eventually(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


async def settled():
    """Until no early work is running or due, so that whatever wasn't sent by then never will be."""
    tasks = (
        "Warmer.",
        "TextBox.warm",
        "Replica._look",
        "Planner._take_turn",
        "Archivist.",
        "Keeper.",
    )
    timers = ("ChatTracker.rewarm", "Replica._look", "Launch.warm", "Planner.resume")
    loop = asyncio.get_running_loop()

    def is_working():
        due = (each._callback for each in (*loop._scheduled, *loop._ready) if not each.cancelled())
        is_due = any(getattr(each, "__qualname__", "") in timers for each in due)
        return is_due or any(
            t.get_coro().__qualname__.startswith(tasks) for t in asyncio.all_tasks()
        )

    await eventually(lambda: not is_working())


async def ask(chat, text, **arguments):
    return await (await chat.submit(text, **arguments)).done()


SECRET = "a secret of at least thirty-two bytes"


def token(sub="ann", secret=SECRET, algorithm="HS256", **claims):
    claims = {"sub": sub, "exp": time.time() + 600, **claims}
    return jwt.encode({k: v for k, v in claims.items() if v is not None}, secret, algorithm)


@asynccontextmanager
async def serve_in_process(*flags, command=(sys.executable, "-m", "earlyfill", "serve")):
    """`earlyfill serve` itself, for tests that signal it or read its output."""
    command = [*command, "--port=0", *flags]
    process = await asyncio.create_subprocess_exec(*command, stdout=PIPE, stderr=PIPE)
    log = asyncio.create_task(process.stderr.read())
    try:
        announcement = await process.stdout.readline()
        assert announcement, await log
        served = Served(announcement.decode().split()[-1])
        served.process, served.log = process, log
        yield served
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()
        await log


@asynccontextmanager
async def site(*routes, port=0):
    """Somebody else's server. Yields its address."""
    config = uvicorn.Config(
        Starlette(routes=routes),
        http=_DecliningProtocol,
        log_config=None,
        timeout_graceful_shutdown=0,
    )
    with listen(Settings(port=port)) as listener:
        async with _running(uvicorn.Server(config), listener):
            yield address(listener)
