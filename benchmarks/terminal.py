"""This module times a terminal agent's first message under `earlyfill run`, on a cold Ollama."""

import json
import os
import random
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import httpx
import pexpect
import psutil

from earlyfill.text import filler

from .loopback import find_program, free_port
from .ollama import TOOLS_TEMPLATE, Ollama, start_ollama
from .page import table
from .run import SMALL_MODEL, Run

_MODEL, _CONTEXT = "smol", 16_384
_TASK = "Find out why the build fails on a fresh clone and tell me how to mend it"
_QUICK_SECONDS, _SLOW_SHARE = 10, 1.3  # a slow typist takes this share of the first launch's wait
_START_SECONDS = 6  # until an agent takes keys, which count toward the typing
_OFFLINE = (
    *("PI_OFFLINE", "OPENCODE_DISABLE_MODELS_FETCH", "OPENCODE_DISABLE_AUTOUPDATE"),
    *("OPENCODE_DISABLE_DEFAULT_PLUGINS", "OPENCODE_DISABLE_LSP_DOWNLOAD"),
)
# Codex and opencode wait for a terminal's answers to these: the cursor's place, and its kind.
_ANSWERS = {b"\x1b[6n": b"\x1b[1;1R", b"\x1b[c": b"\x1b[?62c"}


class Agent(NamedTuple):
    command: list[str]
    settings_file: str = ""
    settings: Callable[[str, Path], str] = lambda url, folder: ""


def _opencode(url: str, _: Path) -> str:
    local = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": "{env:OPENAI_BASE_URL}"}}
    provider: dict[str, object] = {"local": local | {"models": {_MODEL: {}}}}
    return json.dumps({"model": f"local/{_MODEL}", "provider": provider})


def _codex(url: str, folder: Path) -> str:
    return f"""model = "{_MODEL}"
model_provider = "local"
web_search = "disabled"
check_for_update_on_startup = false
analytics.enabled = false
projects."{folder}".trust_level = "trusted"
model_providers.local = {{ name = "local", base_url = "{url}", wire_api = "responses" }}
"""


def _pi(url: str, _: Path) -> str:
    local = {"baseUrl": url, "api": "openai-completions", "apiKey": "none"}
    return json.dumps({"providers": {"local": local | {"models": [{"id": _MODEL}]}}})


SMALL_AGENT = Agent([sys.executable, str(Path(__file__).with_name("small_agent.py")), _MODEL])
_AGENTS = {
    "pi": Agent(["pi", "--provider", "local", "--model", _MODEL], ".pi/agent/models.json", _pi),
    "opencode": Agent(["opencode"], ".config/opencode/opencode.json", _opencode),
    "Codex": Agent(["codex"], ".codex/config.toml", _codex),
    "`small_agent.py`": SMALL_AGENT,
}


@dataclass
class _Project:
    agent: Agent
    ollama: Ollama
    home: Path
    port: int

    def launch(self, typing_seconds: float) -> tuple[float, str]:
        """Return the first message's wait, and the tokens that were warmed, from the last line."""
        self.ollama.unload(_MODEL)
        outer = {name: value for name, value in os.environ.items() if not name.startswith("XDG_")}
        variables = {"HOME": str(self.home), "TERM": "xterm", **dict.fromkeys(_OFFLINE, "1")}
        flags = ["--backend=ollama", f"--backend-url={self.ollama.url}", f"--port={self.port}"]
        arguments = ["-m", "earlyfill", "run", *flags, "--", *self.agent.command]
        with pexpect.spawn(
            sys.executable, arguments, cwd=self.home / "project", env=outer | variables
        ) as terminal:
            terminal.delaybeforesend = None
            _watch(terminal, _START_SECONDS)
            for key in _TASK:
                terminal.send(key)
                _watch(terminal, (typing_seconds - _START_SECONDS) / len(_TASK))
            _watch(terminal, 0.3)
            terminal.send("\r")
            quiet = 0
            while quiet < 3:  # a title may come before the message, or after it
                _watch(terminal, 1)
                quiet = quiet + 1 if self._has_answered() else 0
            terminal.kill(signal.SIGTERM)
            terminal.expect(rb"earlyfill ([^\n]*)\. The first message waited ([\d.]+) s")
        self._end_daemons()
        warmed = re.search(r"\d[\d,]*", terminal.match[1].decode())
        return float(terminal.match[2]), warmed[0] if warmed else ""

    def _end_daemons(self) -> None:
        """Codex leaves one running. Only what this project has started has its home folder."""
        for process in psutil.process_iter(["environ"]):
            if (process.info["environ"] or {}).get("HOME") == str(self.home):
                with suppress(psutil.NoSuchProcess):
                    process.kill()

    def _has_answered(self) -> bool:
        metrics = httpx.get(f"http://127.0.0.1:{self.port}/metrics", trust_env=False).text
        return 'queue_depth{kind="reply"} 0' in metrics and "completions_total{" in metrics


def measure(run: Run) -> str:
    agents = dict(list(_AGENTS.items())[: run.capped(len(_AGENTS))])
    for agent in agents.values():
        find_program(agent.command[0])
    with start_ollama(OLLAMA_FLASH_ATTENTION="0") as ollama:
        ollama.create("base", SMALL_MODEL, "float16", template=TOOLS_TEMPLATE, context=_CONTEXT)
        # The agents allow replies of any length, and so small a model would ramble.
        parameters = {"num_ctx": _CONTEXT, "stop": [".", ",", "<|im_end|>"], "temperature": 0}
        model = {"model": _MODEL, "from": "base", "parameters": parameters, "stream": False}
        httpx.post(f"{ollama.url}/api/create", json=model, trust_env=False).raise_for_status()
        rows = [[name, *_row(agent, ollama)] for name, agent in agents.items()]
    later = ["second launch", "its typing", f"with {_QUICK_SECONDS} s of typing"]
    return table(["agent", "tokens warmed", "first launch", *later], rows)


def _row(agent: Agent, ollama: Ollama) -> list[str]:
    with TemporaryDirectory() as folder:
        project = _Project(agent, ollama, home := Path(folder), free_port())
        subprocess.run(["git", "init", "--quiet", home / "project"], check=True)
        words = 3000 if agent is SMALL_AGENT else 100
        (home / "project" / "AGENTS.md").write_text(filler(words, random.Random(0)))
        if agent.settings_file:
            (path := home / agent.settings_file).parent.mkdir(parents=True)
            path.write_text(agent.settings(f"http://127.0.0.1:{project.port}/v1", home / "project"))
        first, _ = project.launch(_QUICK_SECONDS)
        second, tokens = project.launch(typing := max(_SLOW_SHARE * first, _QUICK_SECONDS))
        quick, _ = project.launch(_QUICK_SECONDS)
    waits = (f"{each:.2f} s ({first / each:.1f}×)" for each in (second, quick))
    return [tokens, f"{first:.1f} s", next(waits), f"{typing:.0f} s", next(waits)]


def _watch(terminal: pexpect.spawn, seconds: float) -> None:
    """Read the screen for so long, as a terminal would."""
    until = time.monotonic() + seconds
    while (left := until - time.monotonic()) > 0:
        with suppress(pexpect.TIMEOUT):
            shown = terminal.read_nonblocking(2**16, left)
            for question, answer in _ANSWERS.items():
                if question in shown:
                    terminal.send(answer)
