"""Under `earlyfill run`, a program looks and behaves as it does alone."""

import hashlib
import os
import shlex
import signal
import socket
import subprocess
import sys
import termios

import pexpect
import pytest

from benchmarks.loopback import free_port
from tests.support.programs import running

PORT = free_port()
RUN = [sys.executable, "-m", "earlyfill", "run", "--backend=ollama"]
RUN += [f"--backend-url=http://127.0.0.1:{PORT}", "--"]
PROGRAM = """
import hashlib, os, signal, subprocess, sys, termios, tty
signal.signal(signal.SIGWINCH, lambda *_: os.write(1, b"size %d %d;" % termios.tcgetwinsize(0)))
signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b"poked;"))
print("ready", *termios.tcgetwinsize(0), *map(os.isatty, range(3)), flush=True)
while True:
    try:
        exec(input())
    except KeyboardInterrupt:
        print("interrupted;", flush=True)
"""


@pytest.fixture(scope="module", autouse=True)
def _no_engine(tmp_path_factory):
    """Something else is at its address, which the log would complain of."""
    command = [sys.executable, "-m", "http.server", "--bind", "127.0.0.1", str(PORT)]
    with running(command, PORT, cwd=tmp_path_factory.mktemp("site"), stderr=subprocess.DEVNULL):
        yield


@pytest.fixture
def terminal():
    command = [*RUN, sys.executable, "-c", PROGRAM]
    with pexpect.spawn(command[0], command[1:], dimensions=(31, 97), timeout=60) as terminal:
        terminal.expect_exact("ready 31 97 True True True\r\n")
        assert terminal.before == b""
        yield terminal


def test_sizes_signals_pastes_and_the_status_pass_through(terminal):
    terminal.setwinsize(40, 120)
    terminal.expect_exact("size 40 120;")
    terminal.kill(signal.SIGUSR1)
    terminal.expect_exact("poked;")
    terminal.sendline("print('wait' + 'ing', flush=True); input()")
    terminal.expect_exact("waiting")
    terminal.sendintr()
    terminal.expect_exact("interrupted;")

    paste = b"\x1b[200~" + bytes(range(256)) * 800 + b"\x1b[201~"
    read = f"sys.stdin.buffer.read({len(paste)})"
    terminal.sendline(
        f"tty.setraw(0); print('r' + 'aw;', flush=True); "
        f"print(hashlib.md5({read}).hexdigest(), 'x' * 10**5, end='.'); sys.exit(7)"
    )
    terminal.expect_exact("raw;")
    with os.fdopen(os.dup(terminal.child_fd), "wb") as keyboard:
        keyboard.write(paste)
    terminal.expect_exact(pexpect.EOF, searchwindowsize=1)
    shown, _, line = terminal.before.decode().strip().partition(".")
    assert shown == f"{hashlib.md5(paste).hexdigest()} {'x' * 10**5}"
    assert (line.startswith("earlyfill warmed nothing"), "\n" in line) == (True, False)
    assert terminal.wait() == 7


def test_a_crash_restores_the_terminal_and_is_reported_as_one(terminal):
    assert not termios.tcgetattr(terminal.child_fd)[3] & termios.ICANON
    terminal.sendline("tty.setraw(0); os.kill(os.getpid(), signal.SIGKILL)")
    terminal.expect(pexpect.EOF)
    assert termios.tcgetattr(terminal.child_fd)[3] & termios.ICANON
    assert (terminal.wait(), terminal.signalstatus) == (None, signal.SIGKILL)


@pytest.mark.parametrize("is_stopped", [False, True])
def test_closing_the_terminal_hangs_up_on_the_program(terminal, tmp_path, is_stopped):
    os.mkfifo(fifo := tmp_path / "fifo")
    terminal.sendline(f"held = open({str(fifo)!r}, 'w'); signal.pause()")
    with fifo.open() as held:
        if is_stopped:  # so that it finds the signals of the hang-up before the end of its input
            os.kill(terminal.pid, signal.SIGSTOP)
            os.waitpid(terminal.pid, os.WUNTRACED)
        terminal.ptyproc.fileobj.close()
        assert held.read() == ""  # which returns when the program has ended
    assert (terminal.wait(), terminal.signalstatus) == (None, signal.SIGHUP)


def test_ctrl_z_stops_the_job_and_fg_resumes_it(tmp_path):
    (script := tmp_path / "program.py").write_text(PROGRAM)
    variables = os.environ | {"PS1": "shell$ ", "TERM": "dumb", "HISTFILE": ""}
    with pexpect.spawn("bash", ["--norc", "-i"], env=variables, timeout=60) as shell:
        shell.sendline(shlex.join([*RUN, sys.executable, str(script)]) + f" 2>{tmp_path}/errors")
        shell.expect_exact("True True False")
        # By the key, and by itself, as a program does that has its terminal raw.
        for rows, keys in ((50, "\x1a"), (51, "os.killpg(0, signal.SIGTSTP)\r")):
            shell.send(keys)
            shell.expect(r"Stopped.*shell\$ ")
            shell.setwinsize(rows, 70)
            shell.sendline("fg")
            shell.expect_exact(f"size {rows} 70;")
            shell.sendline("print(6 * 7)")
            shell.expect_exact("42\r\n")
        shell.sendline("sys.exit(3)")
        shell.expect_exact("shell$ ")
        shell.sendline("echo status $?")
        shell.expect_exact("status 3")
    assert (tmp_path / "errors").read_text().count("\n") == 1


def test_pipes_stay_pipes_and_the_proxy_ends_with_the_program():
    script = 'cat; test -t 0 || test -t 1 || echo "$OPENAI_BASE_URL" "$ANTHROPIC_BASE_URL" '
    script += '"$OLLAMA_HOST" "$(ulimit -Sn)" "$HF_HUB_DISABLE_PROGRESS_BARS" >&2; exit 5'
    limited = ["sh", "-c", 'unset HF_HUB_DISABLE_PROGRESS_BARS; ulimit -Sn 500; exec "$@"', "sh"]
    data = b"a\r\nb\n\x00\x03\xff"
    result = subprocess.run([*limited, *RUN, "sh", "-c", script], input=data, capture_output=True)
    assert (result.returncode, result.stdout) == (5, data)
    theirs, ours = result.stderr.decode().splitlines()
    base = theirs.split()[1]
    assert theirs.split() == [f"{base}/v1", base, base, "500"]
    assert (base.startswith("http://127.0.0.1:"), ours.startswith("earlyfill ")) == (True, True)


def test_without_a_terminal_a_signal_is_passed_on():
    program = [sys.executable, "-c", "print(flush=True); input()"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*RUN, *program], start_new_session=True, **pipes) as process:
        process.stdout.readline()
        process.terminate()
        assert process.wait() == -signal.SIGTERM
        assert process.stderr.read().startswith(b"earlyfill warmed nothing")


@pytest.mark.parametrize(("name", "status"), [("no-such-program", 127), (__file__, 126)])
def test_a_program_that_cannot_run_gives_a_shells_status(name, status):
    result = subprocess.run([*RUN, name], capture_output=True, text=True)
    assert (result.returncode, name in result.stderr) == (status, True)


@pytest.mark.parametrize("has_terminal", [False, True])
def test_killing_earlyfill_kills_the_program(tmp_path, has_terminal):
    os.mkfifo(fifo := tmp_path / "fifo")
    command = [*RUN, "sh", "-c", f"trap '' HUP; read _; sleep 400 >{fifo} & wait"]
    ours, theirs = os.openpty() if has_terminal else os.pipe()[::-1]
    os.write(ours, b"\n")
    output = theirs if has_terminal else subprocess.DEVNULL
    with (
        subprocess.Popen(command, stdin=theirs, stdout=output, start_new_session=True) as process,
        fifo.open() as held,
    ):
        process.kill()
        assert held.read() == ""  # which returns when the program has ended
    for each in (ours, theirs):
        os.close(each)


def test_keys_that_are_typed_during_the_start_arrive_once_and_as_they_were_meant():
    script = "import os; print([os.read(0, 99) for _ in range(4)])"
    command = [*RUN, sys.executable, "-c", f"print('ready', flush=True); {script}"]
    with pexpect.spawn(command[0], command[1:], timeout=60) as terminal:
        terminal.delaybeforesend = None
        terminal.send("a line\rflushed\x04\x04half")
        terminal.expect_exact("ready")
        assert terminal.before == b"a line\r\nflushedhalf"
        terminal.sendline(" more")
        terminal.expect_exact(repr([b"a line\n", b"flushed", b"", b"half more\n"]))


@pytest.mark.parametrize("make", [os.pipe, lambda: [each.detach() for each in socket.socketpair()]])
def test_input_on_a_pipe_is_a_sign_and_reaches_the_program(make):
    watcher = """
import os, sys
from earlyfill.launcher.program import run_program
class Observer:
    def start(self): os.write(2, b"s")
    def note_sign(self): os.write(2, b"!")
sys.exit(run_program(["cat"], os.environ, Observer()))
"""
    theirs, ours = make()
    pipes = {"stdin": theirs, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", watcher], **pipes) as process:
        assert process.stderr.read(1) == b"s"
        for data in (b"{}\n", b"\0\xff\r"):
            os.write(ours, data)
            assert (process.stdout.read(3), process.stderr.read(1)) == (data, b"!")
        os.close(ours)
        assert process.wait() == 0
    os.close(theirs)


def test_input_that_the_program_leaves_stays_in_its_pipe():
    result = subprocess.run(
        ["sh", "-c", '"$@"; cat', "sh", *RUN, "true"], input=b"rest", capture_output=True
    )
    assert result.stdout == b"rest"


def test_the_program_starts_before_the_server_is_imported():
    script = "import sys, earlyfill.cli.run; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"httpx", "starlette", "uvicorn", "structlog", "rich"} & {*imported}
