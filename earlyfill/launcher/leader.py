"""This script leads the pseudo-terminal's session, and stops and ends as the program does.

The kernel ignores Ctrl+Z for a process group that has no parent in its own session. So the program
can't lead the session itself, as it would with `pty.spawn` or ptyprocess. The script imports
nothing of ours, so that it starts at once.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

CANNOT_RUN, NOT_FOUND = 126, 127  # the statuses that a shell gives
GONE = (ProcessLookupError, PermissionError)  # macOS raises the second for a group of zombies
# The program may be a wrapper, such as npx, so its descendants go too.
_GUARD = """
end() { for child in $(pgrep -P "$1"); do end "$child"; done; kill -KILL "$1"; }
program=$0; while read -r id; do program=$id; done; end "$program"
"""


def signals_to_forward(*names: str) -> list[signal.Signals]:
    """One that is ignored, as under nohup, must stay so for the program to inherit that."""
    known = (getattr(signal, each, None) for each in names)
    return [each for each in known if each and signal.getsignal(each) != signal.SIG_IGN]


def exit_as(code: int, at_once: bool = False) -> NoReturn:
    """End with this status, or if it is negative, by that signal.

    Ending `at_once` skips Python's clean-up, which would crash a thread that is still importing.
    """
    if code < 0 and sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # only the program's core is of any use
        with suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    (os._exit if at_once else sys.exit)(code)


def status_for(error: OSError) -> int:
    return NOT_FOUND if isinstance(error, FileNotFoundError) else CANNOT_RUN


@contextmanager
def guarding(lifeline: int, program: int | None = None) -> Iterator[None]:
    """Kill the program if the pipe's other end closes, as when SIGKILL ends its owner.

    A program that starts later writes its id to that pipe.
    """
    guard = subprocess.Popen(
        ["/bin/sh", "-c", _GUARD, str(program or "")],
        stdin=lifeline,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # so that no signal for the job ends it
    )
    try:
        yield
    finally:
        guard.kill()
        guard.wait()


FORWARDED = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGTSTP")


if sys.platform != "win32":
    import fcntl
    import termios

    def _lead(lifeline: int, command: list[str]) -> int:
        os.set_inheritable(lifeline, False)
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # or only the foreground could name a new one
        if not (program := os.fork()):
            _become(command)

        def forward(number: int, _: object) -> None:
            with suppress(*GONE):
                (os.killpg if number in (signal.SIGHUP, signal.SIGTSTP) else os.kill)(
                    program, number
                )

        for each in signals_to_forward(*FORWARDED):
            signal.signal(each, forward)
        with guarding(lifeline, program):
            while os.WIFSTOPPED(status := os.waitpid(program, os.WUNTRACED)[1]):
                signal.raise_signal(signal.SIGSTOP)
                with suppress(*GONE):
                    os.killpg(program, signal.SIGCONT)
        with suppress(OSError):  # or our end would hang up on what the program has left running
            os.tcsetpgrp(0, os.getpid())
        return os.waitstatus_to_exitcode(status)

    def _become(command: list[str]) -> NoReturn:
        os.setpgid(0, 0)
        os.tcsetpgrp(0, os.getpid())
        for each in (signal.SIGTTOU, signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores the last two
            signal.signal(each, signal.SIG_DFL)
        try:
            os.execvp(command[0], command)
        except OSError as error:
            print(
                f"earlyfill: can't run {command[0]}: {error.strerror}", file=sys.stderr, flush=True
            )
            os._exit(status_for(error))

    if __name__ == "__main__":
        exit_as(_lead(int(sys.argv[1]), sys.argv[2:]))
