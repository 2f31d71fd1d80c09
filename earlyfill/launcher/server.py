"""This module serves the APIs on a thread of their own, for as long as a program runs."""

import asyncio
import socket
import threading
from concurrent.futures import Future
from contextlib import suppress

from pydantic import Field

from ..api.app import create_app
from ..api.listener import create_server
from ..backends.http.backend import HttpBackend
from ..backends.http.profiles import PROFILES
from ..metrics import Metrics
from ..settings import Settings
from .launch import Launch
from .prefix_files import PrefixFile

_CLOSING_SECONDS = 3


class LaunchSettings(Settings):
    port: int = Field(0, ge=0, le=65535)


def backend_for_one(settings: Settings) -> HttpBackend | None:
    """One person needs no salt, which would change at each launch, and keeps nobody waiting."""
    if profile := PROFILES.get(settings.backend):
        return HttpBackend(
            settings, Metrics(), profile._replace(salts_cache=False, piece_seconds=1.5)
        )
    return None


class ProgramServer:
    """The main thread is left to the terminal, so that neither ever waits for the other."""

    def __init__(self, settings: Settings, listener: socket.socket, file: PrefixFile) -> None:
        if settings.backend == "ollama":  # its own commands in the program's shell come here too
            settings = settings.model_copy(update={"pass_route": (*settings.pass_route, "/api")})
        app = create_app(settings, backend=backend_for_one(settings))
        self._server, self._loop = create_server(app, settings), asyncio.new_event_loop()
        made: Future[Launch] = Future()

        async def serve() -> None:
            made.set_result(launch := Launch(app.state.proxy, file))
            await app.state.proxy.backend.is_ready()
            launch.warm()
            await self._server.serve([listener])

        run = self._loop.run_until_complete
        self._thread = threading.Thread(target=run, args=[serve()], daemon=True)
        self._thread.start()
        self._launch = made.result()

    def note_key(self) -> None:
        self._loop.call_soon_threadsafe(self._launch.note_key)

    def close(self) -> str:
        """Stop serving, save the prefix, and return a line that tells what was gained."""
        with suppress(TimeoutError):
            asyncio.run_coroutine_threadsafe(self._launch.note_exit(), self._loop).result(1)
        self._server.should_exit = True
        self._thread.join(_CLOSING_SECONDS)
        self._launch.save()
        return self._launch.summary()
