"""This module serves the APIs for as long as a program runs."""

import asyncio
import socket
import threading
from contextlib import suppress

from ..api.app import create_app
from ..api.listener import create_server
from ..settings import Settings
from .backend import backend_for_one
from .launch import Launch
from .prefix_files import PrefixFile

_SAVING_SECONDS, _CLOSING_SECONDS = 10, 3


class ProgramServer:
    def __init__(self, settings: Settings, file: PrefixFile) -> None:
        if settings.backend == "ollama":  # its own commands in the program's shell come here too
            settings = settings.model_copy(update={"pass_route": (*settings.pass_route, "/api")})
        app = create_app(settings, backend=backend_for_one(settings))
        self._server, self._loop = create_server(app, settings), asyncio.new_event_loop()
        self._backend, self._has_ended = app.state.proxy.backend, threading.Event()

        async def launch() -> Launch:
            return Launch(app.state.proxy, file)

        self._launch = self._loop.run_until_complete(launch())

    def serve(self, listener: socket.socket) -> None:
        """Return once another thread has called `close`."""

        async def serve() -> None:
            await self._backend.is_ready()
            self._launch.warm()
            await self._server.serve([listener])

        try:
            self._loop.run_until_complete(serve())
        finally:
            self._has_ended.set()

    def note_sign(self) -> None:
        self._loop.call_soon_threadsafe(self._launch.note_sign)

    def close(self) -> str:
        """Stop serving, save the prefix, and return a line that tells what was gained."""
        saving = asyncio.run_coroutine_threadsafe(self._launch.note_exit(), self._loop)
        with suppress(TimeoutError, KeyboardInterrupt):
            saving.result(_SAVING_SECONDS)
        saving.cancel()
        self._server.should_exit = True
        self._has_ended.wait(_CLOSING_SECONDS)
        self._launch.save()
        return self._launch.summary()
