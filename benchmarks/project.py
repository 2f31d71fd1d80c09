"""A project is a folder and a home in which a real terminal agent is launched, and typed into."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory
from typing import NamedTuple

import pexpect
import psutil

from earlyfill.errors import SetupError
from earlyfill.text import filler

from .loopback import find_program

MODEL = "smol"
_OFFLINE = (
    *("PI_OFFLINE", "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "OPENCODE_DISABLE_MODELS_FETCH"),
    *(
        "OPENCODE_DISABLE_AUTOUPDATE",
        "OPENCODE_DISABLE_DEFAULT_PLUGINS",
        "OPENCODE_DISABLE_LSP_DOWNLOAD",
    ),
)
# Codex and opencode wait for a terminal's answers to these: the cursor's place, and its kind.
_ANSWERS = {b"\x1b[6n": b"\x1b[1;1R", b"\x1b[c": b"\x1b[?62c"}
_PATIENCE_SECONDS, _SETTLING_SECONDS = 400, 1


class Agent(NamedTuple):
    command: tuple[str, ...]
    ready: str  # on its screen once it takes keys
    least_tokens: int  # of a message, and more than a title has
    resuming: tuple[str, ...] = ("--continue",)
    words: int = 100  # of its AGENTS.md


AGENTS = {
    "pi": Agent(("pi",), MODEL, 1000),
    "opencode": Agent(("opencode",), "Build", 5000),
    "Codex": Agent(("codex",), MODEL, 6500, ("resume", "--last")),
    "Claude Code": Agent(("claude",), "shift+tab", 5000),
    "Qwen Code": Agent(("qwen",), "message", 15_000),
}
SMALL_AGENT = Agent(
    (sys.executable, str(Path(__file__).with_name("small_agent.py")), MODEL),
    "agent>",
    100,
    words=3000,
)


class Turn(NamedTuple):
    """This is a message as earlyfill's log has it."""

    seconds: float  # from its request to its first text
    tokens: int
    reused: int | None


class Terminal:
    def __init__(self, child: pexpect.spawn, agent: Agent, log: Path) -> None:
        self._child, self._agent, self._log, self.screen = child, agent, log, b""
        child.delaybeforesend = None

    def say(self, text: str, seconds: float = 2) -> Turn:
        """Type a message, or with no time for that paste it, and wait for its reply."""
        before = len(self._turns())
        is_plain = self._agent.command[0] == sys.executable
        for key in text if seconds else [text if is_plain else f"\x1b[200~{text}\x1b[201~"]:
            for at in range(0, len(key), 1000):
                self._child.send(key[at : at + 1000])
                self.watch(seconds / len(text) or 0.01)
        self.watch(0.3 + len(text) / 20_000)
        self._child.send("\r")
        self.wait_until(lambda: len(self._turns()) > before)
        self.watch(1)  # the agent stores the reply
        return self._turns()[before]

    def wait_until(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not condition():
            if time.monotonic() > deadline or not self._child.isalive():
                raise SetupError(
                    f"{self._agent.command[0]} got no further than {self.screen[-999:]!r}"
                )
            self.watch(0.05)

    def watch(self, seconds: float) -> None:
        """Read the screen for so long, as a terminal would."""
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0:
            with suppress(pexpect.TIMEOUT, pexpect.EOF):
                self.screen += (shown := self._child.read_nonblocking(2**16, left))
                for question, answer in _ANSWERS.items():
                    if question in shown:
                        self._child.send(answer)

    def close(self) -> None:
        self._child.kill(signal.SIGTERM)
        self.wait_until(lambda: not self._child.isalive())
        self.watch(0.05)

    def _turns(self) -> list[Turn]:
        lines = map(json.loads, self._log.read_text().splitlines())
        return [
            Turn(each["first_text_ms"] / 1000, each["prompt_tokens"], each.get("reused_tokens"))
            for each in lines
            if each.get("prompt_tokens", 0) >= self._agent.least_tokens and "first_text_ms" in each
        ]


class Project:
    def __init__(self, agent: Agent, home: Path, flags: tuple[str, ...]) -> None:
        self._agent, self.home, self._flags = agent, home, flags
        outer = {name: value for name, value in os.environ.items() if not name.startswith("XDG_")}
        self._variables = (
            outer | {"HOME": str(home), "TERM": "xterm"} | dict.fromkeys(_OFFLINE, "1")
        )
        folders = [home / "project", home / "another"]
        for seed, folder in enumerate(folders):
            subprocess.run(["git", "init", "--quiet", folder], check=True)
            for name in ("AGENTS.md", "CLAUDE.md"):
                (folder / name).write_text(filler(agent.words, random.Random(seed)))
        # These are the user's answers to the questions of a first start, and name no model.
        trusted = {str(each): {"hasTrustDialogAccepted": True} for each in folders}
        answers = {"hasCompletedOnboarding": True, "projects": trusted}
        (home / ".claude.json").write_text(json.dumps(answers))
        (home / ".codex").mkdir()
        lines = (f'projects."{each}".trust_level = "trusted"\n' for each in folders)
        (home / ".codex/config.toml").write_text("".join(lines))

    @contextmanager
    def launch(
        self, *flags: str, resumes: bool = False, folder: str = "project"
    ) -> Iterator[Terminal]:
        with NamedTemporaryFile(dir=self.home) as log:
            arguments = [
                "-m",
                "earlyfill",
                "run",
                f"--log-file={log.name}",
                *self._flags,
                *flags,
                "--",
            ]
            arguments += [*self._agent.command, *self._agent.resuming * resumes]
            options = {"cwd": self.home / folder, "env": self._variables, "dimensions": (40, 120)}
            with pexpect.spawn(sys.executable, arguments, **options) as child:
                terminal = Terminal(child, self._agent, Path(log.name))
                terminal.wait_until(lambda: self._agent.ready.encode() in terminal.screen)
                terminal.watch(_SETTLING_SECONDS * (self._agent.command[0] != sys.executable))
                yield terminal
                terminal.close()

    def ask(
        self,
        text: str,
        *flags: str,
        seconds: float = 2,
        resumes: bool = False,
        folder: str = "project",
    ) -> Turn:
        """Return the one message of a launch."""
        with self.launch(*flags, resumes=resumes, folder=folder) as terminal:
            return terminal.say(text, seconds)

    def warm(self) -> None:
        command = [sys.executable, "-m", "earlyfill", "warm"]
        subprocess.run(command, cwd=self.home / "project", env=self._variables, check=True)

    def end_daemons(self) -> None:
        """Codex leaves one running. Only what this project has started has its home folder."""
        for process in psutil.process_iter(["environ"]):
            if (process.info["environ"] or {}).get("HOME") == str(self.home):
                with suppress(psutil.NoSuchProcess):
                    process.kill()


@contextmanager
def new_project(agent: Agent, *flags: str) -> Iterator[Project]:
    """The flags are for each launch."""
    find_program(agent.command[0])
    with TemporaryDirectory(ignore_cleanup_errors=True) as home:
        project = Project(agent, Path(home), flags)
        try:
            yield project
        finally:
            project.end_daemons()
