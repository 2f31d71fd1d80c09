"""An editor writes to its agent through a pipe. This module tells when, and never looks at what."""

import os
import select
import signal
import stat
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress

_INPUT, _CHUNK_BYTES = 0, 2**16


class InputWatch:
    """A pipe can signal each write, so it stays the program's own, with all that is left unread.

    A socket, which Node gives its children, doesn't while its reader waits, and Windows has no such
    signal. There the bytes are copied.
    """

    def __init__(self, on_input: Callable[[], None]) -> None:
        self._on_input, mode = on_input, 0
        with suppress(OSError):
            mode = os.fstat(_INPUT).st_mode
        self._signals = stat.S_ISFIFO(mode) and sys.platform != "win32"
        is_copied = not self._signals and (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode))
        self.programs_end: int | None
        self.programs_end, self._our_end = os.pipe() if is_copied else (None, -1)

    def start(self, stack: ExitStack) -> None:
        """Call this once the program has started. The watch ends with the stack."""
        if self.programs_end is not None:
            os.close(self.programs_end)
            threading.Thread(target=self._copy, daemon=True).start()
        elif self._signals and sys.platform != "win32":
            import fcntl

            def set_signalling(is_on: bool) -> None:
                flags = fcntl.fcntl(_INPUT, fcntl.F_GETFL) & ~os.O_ASYNC
                fcntl.fcntl(_INPUT, fcntl.F_SETFL, flags | os.O_ASYNC * is_on)

            signal.signal(signal.SIGIO, lambda *_: self._on_input())
            with suppress(OSError):
                fcntl.fcntl(_INPUT, fcntl.F_SETOWN, os.getpid())
                set_signalling(True)
                stack.callback(set_signalling, False)

    def _copy(self) -> None:
        with suppress(OSError), open(self._our_end, "wb") as pipe:  # noqa: PTH123
            while data := _read():
                self._on_input()
                pipe.write(data)
                pipe.flush()


def _read() -> bytes:
    while True:
        try:
            return os.read(_INPUT, _CHUNK_BYTES)
        except BlockingIOError:  # whoever made it has chosen that
            select.select([_INPUT], [], [])
