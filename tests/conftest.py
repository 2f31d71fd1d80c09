import asyncio
import os
import threading
from contextlib import suppress

import pytest
import torch
from filelock import FileLock

from earlyfill import Finish, Text
from earlyfill.backends.embedded.session import EmbeddedSession
from earlyfill.engine.runners import kernel_runner
from earlyfill.engine.runners.kernel_runner import KernelRunner
from tests.support.application import in_front_of_a_service
from tests.support.models import Reference, save_tiny_model
from tests.support.programs import redis_server
from tests.support.servers import serve


@pytest.fixture(scope="session", autouse=True)
def _share_the_cores(tmp_path_factory, worker_id):
    """Threads that spin while they wait for each other take several times as long when crowded."""
    with pytest.MonkeyPatch.context() as patch:
        if worker_id != "master":
            for name in ("LOKY_MAX_CPU_COUNT", "OMP_NUM_THREADS"):
                patch.setenv(name, "1")
            torch.set_num_threads(1)
            # One worker compiles the kernels, and the others load them.
            lock = FileLock(tmp_path_factory.getbasetemp().parent / "compiling.lock")
            patch.setattr(kernel_runner, "prepare_forward", lock(kernel_runner.prepare_forward))
        yield


@pytest.fixture(autouse=True)
def _no_settings_from_outside(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith("EARLYFILL_"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("EARLYFILL_STORE", str(tmp_path / "store" / "chats.db"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny random Llama."""
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def reference(tiny):
    return Reference(tiny)


@pytest.fixture
def redis_url(tmp_path):
    with redis_server(tmp_path) as url:
        yield url


@pytest.fixture
async def server(tiny):
    async with serve(tiny, max_tokens=12, message_chars=1000) as served:
        yield served


@pytest.fixture
async def app():
    async with in_front_of_a_service() as app:
        yield app


@pytest.fixture
def gate(server, monkeypatch):
    """Holds the engine before each pass, so that a test decides how far a reply has got."""

    class Gate:
        passes = threading.Semaphore(0)

        def allow(self, passes=10_000):
            self.passes.release(passes)

    gate, run = Gate(), KernelRunner.run

    def held(runner, chunks):
        gate.passes.acquire()
        return run(runner, chunks)

    monkeypatch.setattr(KernelRunner, "run", held)
    yield gate
    gate.allow()


@pytest.fixture
def puppet(monkeypatch):
    """Stands in for the model, where a test needs it to say certain things."""

    class Puppet:
        def __init__(self):
            self.lines = asyncio.Queue()
            self.asked = []

        def say(self, *pieces, end=True):
            for piece in (*pieces, None) if end else pieces:
                self.lines.put_nowait(piece)

    puppet = Puppet()

    async def reply(session, request, control):
        await asyncio.wait([control.submitted])  # it drafts nothing
        puppet.asked.append([message.text for message in request.messages])
        while not control.cancelled.done():
            with suppress(TimeoutError):
                line = await asyncio.wait_for(puppet.lines.get(), 0.01)
                if line is None:
                    return Finish()
                if isinstance(line, Exception):
                    raise line
                control.emit(Text(line))
        return Finish("cancelled")

    monkeypatch.setattr(EmbeddedSession, "generate", reply)
    return puppet
