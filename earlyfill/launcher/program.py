"""This module runs the program as it would run alone, and tells when it gets input."""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Protocol

from .leader import FORWARDED, guarding, signals_to_forward, status_for
from .pipes import InputWatch
from .windows import without_cmd


class Observer(Protocol):
    def start(self) -> None:
        """The program has started. A thread that began sooner would make forking unsafe."""

    def note_sign(self) -> None:
        """A key has been pressed, or input has come on a pipe."""


def run_program(command: Sequence[str], environment: Mapping[str, str], observer: Observer) -> int:
    """Return its exit status, or minus the signal that ended it. Only the main thread may call."""
    # In a pipeline, another program such as a pager may need the terminal as it is.
    if sys.platform != "win32" and os.isatty(0) and os.isatty(1):
        from .pseudo_terminal import PseudoTerminal

        try:
            terminal = PseudoTerminal(observer.note_sign)
        except OSError:
            return _run_directly(command, environment, observer)
        return terminal.run(command, environment, observer.start)
    return _run_directly(command, environment, observer)


def _run_directly(
    command: Sequence[str], environment: Mapping[str, str], observer: Observer
) -> int:
    """The program shares our job, so it stops with us, and gets the terminal's signals itself."""
    with ExitStack() as stack:
        announce, watch = None, InputWatch(observer.note_sign)
        if sys.platform != "win32":
            lifeline, ours = os.pipe()  # our end stays open until we end
            stack.enter_context(guarding(lifeline))
            announce = partial(_write_id, ours)
        try:
            if sys.platform == "win32":  # which wouldn't find an npm program's .cmd by itself
                command = without_cmd(Path(shutil.which(command[0]) or command[0]), command[1:])
            process = subprocess.Popen(
                command,
                stdin=watch.programs_end,
                env=environment,
                close_fds=False,
                preexec_fn=announce,
            )
        except OSError as error:
            print(f"earlyfill: can't run {command[0]}: {error.strerror}", file=sys.stderr)
            return status_for(error)

        def forward(number: int, _: object) -> None:
            if signal.Signals(number).name not in ("SIGINT", "SIGQUIT") or not _gets_keys():
                process.send_signal(number)

        for each in signals_to_forward(*set(FORWARDED) - {"SIGTSTP"}):
            signal.signal(each, forward)
        watch.start(stack)
        observer.start()
        return process.wait()


def _write_id(pipe: int) -> None:
    os.write(pipe, b"%d\n" % os.getpid())


def _gets_keys() -> bool:
    """Tell whether a terminal sends our job its Ctrl+C."""
    if sys.platform == "win32":
        return True
    with suppress(OSError), open(os.ctermid(), "rb", buffering=0) as terminal:  # noqa: PTH123
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
