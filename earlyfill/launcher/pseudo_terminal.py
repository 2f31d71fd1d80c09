"""This module copies bytes between our terminal and the program's. It never looks at them."""

import fcntl
import os
import select
import signal
import subprocess
import sys
import termios
import tty
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from . import leader

assert sys.platform != "win32"

_KEYS, _SCREEN, _ERRORS = 0, 1, 2
_CHUNK_BYTES, _LAST_CHUNKS, _LINE_BYTES = 2**16, 64, 4096
_BACKGROUND_SECONDS = 0.2  # a shell sends no signal when it brings a running job to the front


class PseudoTerminal:
    def __init__(self, on_key: Callable[[], None]) -> None:
        """This raises OSError if the system has no pseudo-terminal to give."""
        self._ours, self._theirs = os.openpty()
        os.set_blocking(self._ours, False)
        termios.tcsetattr(self._theirs, termios.TCSANOW, termios.tcgetattr(_KEYS))
        self._copy_size()
        self._on_key, self._keys = on_key, b""  # those that the program has no room for yet
        self._modes: list[Any] | None = None  # our terminal's own, while we have it raw
        self._leader, self._is_hung_up = 0, False

    def run(
        self, command: Sequence[str], environment: Mapping[str, str], on_start: Callable[[], None]
    ) -> int:
        """Return the program's exit status, or minus the signal that ended it."""
        signals, wake_up = os.pipe()
        os.set_blocking(wake_up, False)
        signal.set_wakeup_fd(wake_up)
        forwarded = leader.signals_to_forward(*leader.FORWARDED)
        for each in (*forwarded, signal.SIGCHLD, signal.SIGCONT, signal.SIGWINCH):
            signal.signal(each, lambda *_: None)  # the pipe gets its number
        lifeline, _ = os.pipe()  # the other end stays open until we end
        os.set_inheritable(lifeline, True)
        if self._is_in_front():
            self._pass_keys_typed_ahead()
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", leader.__file__, str(lifeline), *command],
            stdin=self._theirs,
            stdout=self._theirs,
            stderr=self._theirs if os.isatty(_ERRORS) else None,
            env=environment,
            close_fds=False,  # it gets those that the shell gave us, and none of our own
            start_new_session=True,
        )
        self._leader = process.pid
        try:
            on_start()
            while (code := self._poll()) is None:
                for number in self._copy_until(signals):
                    self._take_signal(number)
        finally:
            self._give_terminal_back()
        process.returncode = code
        return code

    def _poll(self) -> int | None:
        pid, status = os.waitpid(self._leader, os.WNOHANG | os.WUNTRACED)
        if not pid:
            return None
        for _ in range(_LAST_CHUNKS):  # a process that it has left behind may write for ever
            if not self._copy_output():
                break
        if not os.WIFSTOPPED(status):
            return os.waitstatus_to_exitcode(status)
        self._give_terminal_back()
        handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        os.killpg(0, signal.SIGTSTP)  # this returns when the shell continues the job
        signal.signal(signal.SIGTSTP, handler)
        self._take_terminal()
        self._signal(signal.SIGCONT)
        return None

    def _copy_until(self, signals: int) -> bytes:
        """Copy both ways until signals come, and return their numbers."""
        while True:
            self._take_terminal()
            takes_keys = self._modes and not (self._keys or self._is_hung_up)
            readable, writable, _ = select.select(
                [signals, self._ours, *([_KEYS] if takes_keys else [])],
                [self._ours] if self._keys else [],
                [],
                None if self._modes else _BACKGROUND_SECONDS,
            )
            if signals in readable:
                return os.read(signals, _CHUNK_BYTES)
            if _KEYS in readable:
                self._read_keys()
            if writable:
                with suppress(BlockingIOError):
                    self._keys = self._keys[os.write(self._ours, self._keys) :]
            if self._ours in readable:
                self._copy_output()

    def _take_signal(self, number: int) -> None:
        if number == signal.SIGWINCH:
            self._copy_size()
        elif number == signal.SIGCONT and self._modes and self._is_in_front():
            # After a SIGSTOP, the shell has set its own modes. A hang-up sends this signal too.
            with suppress(termios.error):
                tty.setraw(_KEYS, termios.TCSADRAIN)
        elif number not in (signal.SIGCONT, signal.SIGCHLD):
            self._signal(number)

    def _read_keys(self) -> None:
        try:
            self._keys = os.read(_KEYS, _CHUNK_BYTES)
        except BlockingIOError:
            return
        except OSError:
            self._keys = b""
        if self._keys:
            self._on_key()
        else:
            self._hang_up()

    def _copy_output(self) -> bool:
        """Tell whether there was any."""
        try:
            output = os.read(self._ours, _CHUNK_BYTES)
        except OSError:
            return False
        while output and not self._is_hung_up:
            try:
                output = output[os.write(_SCREEN, output) :]
            except BlockingIOError:
                select.select([], [_SCREEN], [])
            except OSError:
                self._hang_up()
        return True

    def _hang_up(self) -> None:
        self._is_hung_up = True
        self._signal(signal.SIGHUP)

    def _signal(self, number: int) -> None:
        with suppress(*leader.GONE):
            os.kill(self._leader, number)

    def _copy_size(self) -> None:
        with suppress(OSError):  # termios.tcgetwinsize would leave out the size in pixels
            size = fcntl.ioctl(_SCREEN, termios.TIOCGWINSZ, bytes(8))
            fcntl.ioctl(self._ours, termios.TIOCSWINSZ, size)

    def _is_in_front(self) -> bool:
        try:
            return os.tcgetpgrp(_KEYS) == os.getpgrp()
        except OSError:  # it is not our controlling terminal, so there are no jobs
            return not self._is_hung_up

    def _take_terminal(self) -> None:
        """The program's terminal edits, echoes and sends signals, so ours must do none of that."""
        if not self._modes and self._is_in_front():
            with suppress(termios.error):
                self._modes = termios.tcgetattr(_KEYS)
                tty.setraw(_KEYS, termios.TCSADRAIN)  # by default it would drop keys typed ahead
            self._copy_size()

    def _pass_keys_typed_ahead(self) -> None:
        """Our terminal has echoed them already, and once it is raw would give Ctrl+D as NUL."""
        modes = termios.tcgetattr(self._theirs)
        end_of_file, keys = modes[tty.CC][termios.VEOF], b""
        while modes[tty.LFLAG] & termios.ICANON and _has_keys() and len(keys) < _LINE_BYTES:
            line = os.read(_KEYS, _LINE_BYTES)
            keys += line if line.endswith(b"\n") else line + end_of_file
        self._take_terminal()
        keys += os.read(_KEYS, _LINE_BYTES) if _has_keys() else b""  # a line that isn't finished
        if keys:
            quiet = [*modes]
            quiet[tty.LFLAG] &= ~termios.ECHO
            termios.tcsetattr(self._theirs, termios.TCSANOW, quiet)
            self._keys = keys[os.write(self._ours, keys) :]
            select.select([self._theirs], [], [], 0)  # this has the kernel take them in now
            termios.tcsetattr(self._theirs, termios.TCSANOW, modes)

    def _give_terminal_back(self) -> None:
        if self._modes and self._is_in_front():
            with suppress(termios.error):
                termios.tcsetattr(_KEYS, termios.TCSADRAIN, self._modes)
        self._modes = None


def _has_keys() -> bool:
    return bool(select.select([_KEYS], [], [], 0)[0])
