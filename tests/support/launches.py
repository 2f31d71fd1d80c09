"""Launches of a program, with earlyfill in this process."""

import asyncio
import random
from contextlib import asynccontextmanager
from pathlib import Path

from click.testing import CliRunner

from earlyfill.cli import main
from earlyfill.launcher.launch import Launch
from earlyfill.launcher.prefix_files import PrefixFile, prefix_paths
from earlyfill.text import filler
from tests.support.application import application, asking
from tests.support.one_slot import OneSlot
from tests.support.servers import serve, settled

SYSTEM, OTHER = (filler(900, random.Random(seed)) for seed in range(2))
TOOLS = [{"type": "function", "function": {"name": "look", "description": OTHER[:900]}}]
TASK = "Why do otters hold hands when they sleep?"
TITLE = {"role": "system", "content": f"Write a title for this: {TASK}"}
LITTLE = 130  # characters: a message, and the template around it


class Machine:
    def __init__(self, engine, url):
        self.engine, self.url = engine, url

    @asynccontextmanager
    async def launch(self, command=("agent",), folder="/project", is_cold=True, **settings):
        model = settings.pop("model", None)
        if is_cold and isinstance(self.engine, OneSlot):
            self.engine.unload()
            self.engine.work.clear()
        self.engine.requests.clear()
        settings = {"backend": "ollama", "backend_url": [self.url], "api": True, **settings}
        async with application(serve(model, is_for_one=True, **settings)) as app:
            proxy = app.server.proxy
            app.launch = Launch(proxy, PrefixFile(command, Path(folder), proxy.settings))
            app.launch.warm()
            if not isinstance(self.engine, OneSlot) or self.engine.computing.is_set():
                await settled()
            yield app
            await app.launch.note_exit()
        app.launch.save()

    async def send(self, body, **launch):
        """Return the characters that the message had to compute, in a launch of its own."""
        async with self.launch(**launch) as app:
            await app.complete(body)
        self.summary = app.launch.summary()
        return self.computed

    @property
    def computed(self):
        return next(each for each in reversed(self.engine.work) if not each.is_warm_up).computed


def chat(*texts, system=SYSTEM, **fields):
    body = asking(*texts, **{"stream": True, "tools": TOOLS, **fields})
    return body | {"messages": [{"role": "system", "content": system}, *body["messages"]]}


def title(**fields):
    return {"model": "small", "messages": [TITLE, {"role": "user", "content": "Go."}], **fields}


def on_disk():
    return "".join(path.read_text() for path in prefix_paths())


def invoke(*arguments, **options):
    """On a thread, since the command has an event loop of its own."""
    return asyncio.to_thread(CliRunner().invoke, main, arguments, **options)
