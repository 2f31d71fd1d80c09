"""This module serves the APIs on a thread of their own, for as long as a program runs."""

import asyncio
import socket
import threading
from concurrent.futures import Future
from typing import ClassVar

from pydantic import Field

from ..api.app import create_app
from ..api.listener import create_server
from ..settings import Settings
from .launch import Launch
from .prefix_files import PrefixFile

_CLOSING_SECONDS = 3


class LaunchSettings(Settings):
    serves_one_program: ClassVar[bool] = True

    port: int = Field(0, ge=0, le=65535)


class ProgramServer:
    """The main thread is left to the terminal, so that neither ever waits for the other."""

    def __init__(self, settings: Settings, listener: socket.socket, file: PrefixFile) -> None:
        if settings.backend == "ollama":  # its own commands in the program's shell come here too
            settings = settings.model_copy(update={"pass_route": (*settings.pass_route, "/api")})
        app = create_app(settings)
        self._server, self._loop = create_server(app, settings), asyncio.new_event_loop()
        made: Future[Launch] = Future()

        async def serve() -> None:
            proxy = app.state.proxy
            proxy.watcher = launch = Launch(proxy, file)
            made.set_result(launch)
            await proxy.backend.is_ready()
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
        self._server.should_exit = True
        self._thread.join(_CLOSING_SECONDS)
        self._launch.save()
        return self._launch.summary()
