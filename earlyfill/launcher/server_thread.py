"""The server has a thread of its own, so that it and the terminal never wait for each other.

Importing it takes most of a second. The program starts meanwhile, and its requests wait in the
listening socket.
"""

import socket
import threading
from collections.abc import Callable
from typing import Protocol

from ..errors import SetupError


class Server(Protocol):
    def serve(self, listener: socket.socket) -> None: ...

    def note_sign(self) -> None: ...

    def close(self) -> str: ...


class ServerThread:
    def __init__(self, make: Callable[[], Server], listener: socket.socket) -> None:
        self._make, self._listener = make, listener
        self._server: Server | None = None
        self._failure = ""
        self._thread = threading.Thread(target=self._run, daemon=True)

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    def prepare(self) -> None:
        """Make the server now, if that may print, or fail in a way that the user must see."""
        self._server = self._make()

    def start(self) -> None:
        self._thread.start()

    def note_sign(self) -> None:
        if self._server:  # else it is about to warm anyway
            self._server.note_sign()

    def close(self) -> str:
        """Return a line that tells what was gained."""
        if self._server and self.is_running:
            summary = self._server.close()
            self._thread.join(0.1)
            return summary
        return self._failure or "earlyfill warmed nothing, since the program ended at once."

    def _run(self) -> None:
        try:
            self._server = self._server or self._make()
            self._server.serve(self._listener)
        except SetupError as error:
            self._failure = f"earlyfill could not start: {error}"
        finally:
            self._listener.close()  # or the program's requests would wait for ever
