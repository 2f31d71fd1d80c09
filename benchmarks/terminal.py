"""This module times agents under `earlyfill run`. Mode `off` stands for the engine alone."""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import httpx

from earlyfill.text import filler

from . import llama_server, ollama
from .cache_models import FAMILIES, write_model
from .loopback import find_program, free_port, running
from .page import number, table
from .project import AGENTS, MODEL, SMALL_AGENT, Turn, new_project
from .run import SMALL_MODEL, Run

_TASKS = ("Find out why the build fails", "Tell me how to mend it", "And the tests", "Why so")
_ALONE, _REMEMBERING = "--mode=off", "--remember-chats=true"
_SESSION_TOKENS = 15_000
# Such a model has only one word, so with these it says that once, and then ends its turn.
ONE_WORD = ("--presence-penalty", "1000", "--repeat-last-n", "1")


@contextmanager
def restartable(
    kind: str, layers: int = 30, port: int = 0
) -> Iterator[tuple[str, Callable[[], None]]]:
    """Yield the flag that names a llama-server with slot files, and a function that restarts it."""
    with TemporaryDirectory() as folder, ExitStack() as stack:
        gguf, port = write_model(kind, Path(folder), layers), port or free_port()
        flags = ["--slot-save-path", folder, "--chat-template", llama_server.TOOLS_TEMPLATE]
        flags += ["--alias", MODEL, *ONE_WORD]

        def restart() -> None:
            stack.close()
            stack.enter_context(llama_server.start_llama_server(gguf, *flags, port=port))

        restart()
        yield f"--backend-url=http://127.0.0.1:{port}", restart


def five_agents(run: Run) -> str:
    rows = []
    for name, agent in list(AGENTS.items())[: run.capped(len(AGENTS))]:
        with (
            restartable("plain") as (flag, restart),
            new_project(agent, flag, _REMEMBERING) as project,
        ):
            first = project.ask(_TASKS[0])
            restart()
            second = project.ask(_TASKS[1])
            restart()
            with project.launch(resumes=True) as terminal:
                resumed = terminal.say(_TASKS[2])
                restart()
                terminal.watch(5)
                after_break = terminal.say(_TASKS[3])
        waits = map(_wait, (first, second, resumed, after_break))
        rows.append(_shown([name, *waits, f"{second.reused or 0:,} of {second.tokens:,}"]))
    launches = ["first launch", "second launch", "resumed", "after a break"]
    return table(["agent", *launches, "tokens reused at the second launch"], rows)


def slot_files(run: Run) -> str:
    kinds = list(FAMILIES)[: run.capped(len(FAMILIES))]
    rows = [
        row for kind in kinds for name in ("opencode", "Codex") for row in _restored(kind, name)
    ]
    return table(
        ["launch", "tokens", "engine alone", "with earlyfill", "a fully warm engine"], rows
    )


def _restored(kind: str, name: str) -> Iterator[list[str]]:
    def row(case: str, alone: Turn, ours: Turn, warm: Turn | None) -> list[str]:
        waits = [_wait(alone), _wait(ours, alone), _wait(warm) if warm else ""]
        return _shown([f"{name}, {kind}: {case}", f"{ours.tokens:,}", *waits])

    with restartable(kind) as (flag, restart), new_project(AGENTS[name], flag) as project:
        alone, warm = (project.ask(task, _ALONE) for task in _TASKS[:2])
        project.ask(_TASKS[2])
        restart()
        yield row("a new session", alone, project.ask(_TASKS[3]), warm)
        if name == "Codex":
            restart()
            yield row(
                "its first in another folder", alone, project.ask(_TASKS[0], folder="another"), None
            )
            return
        project.ask(
            filler(_SESSION_TOKENS - alone.tokens, random.Random(0)), _REMEMBERING, seconds=0
        )
        restart()
        ours = project.ask(_TASKS[0], _REMEMBERING, resumes=True)
        restart()
        alone, warm = (project.ask(task, _ALONE, resumes=True) for task in _TASKS[1:3])
        yield row("a resumed session", alone, ours, warm)


def on_ollama(_: Run) -> str:
    with ollama.start_ollama(OLLAMA_FLASH_ATTENTION="0") as engine:
        engine.create(
            "base", SMALL_MODEL, "float16", template=ollama.TOOLS_TEMPLATE, context=16_384
        )
        # The agents allow replies of any length, and so small a model would ramble.
        parameters = {"num_ctx": 16_384, "stop": [".", ",", "<|im_end|>"], "temperature": 0}
        model = {"model": MODEL, "from": "base", "parameters": parameters, "stream": False}
        httpx.post(f"{engine.url}/api/create", json=model, trust_env=False).raise_for_status()
        with new_project(
            AGENTS["opencode"], f"--backend-url={engine.url}", f"--model={MODEL}"
        ) as project:

            def cold(seconds: float, first: Callable[[], None] = lambda: None) -> Turn:
                engine.unload(MODEL)
                first()
                return project.ask(_TASKS[0], seconds=seconds)

            engine.unload(MODEL)
            alone = project.ask(_TASKS[0], _ALONE)
            project.ask(_TASKS[1])
            turns = {
                "typed for 2 s": cold(2),
                f"typed for {alone.seconds:.0f} s": cold(alone.seconds),
            }
            turns["pasted, after `earlyfill warm`"] = cold(0, project.warm)
    rows = [[f"opencode: {case}", _wait(alone), _wait(ours, alone)] for case, ours in turns.items()]
    return table(["task", "engine alone", "with earlyfill"], rows)


def on_mlx(_: Run) -> str:
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = [find_program("mlx_lm.server"), f"--model={SMALL_MODEL}", f"--port={port}"]
    agent = SMALL_AGENT._replace(command=(*SMALL_AGENT.command[:2], "default_model"), words=300)
    cases = {  # whether the server has restarted, whether it resumes, and the seconds of typing
        "a restarted server, typed for 2 s": (True, False, 2),
        "a restarted server, typed for 20 s": (True, False, 20),
        "a server that has the last session": (False, False, 2),
        "that session, resumed": (False, True, 2),
    }
    waits: dict[str, list[Turn]] = {case: [] for case in cases}
    for flags in ([_ALONE], []):
        with new_project(agent, f"--backend-url={url}", *flags) as project, ExitStack() as stack:
            for at, (case, (restarts, resumes, seconds)) in enumerate(
                [("", (True, False, 2)), *cases.items()]
            ):
                if restarts:
                    stack.close()
                    stack.enter_context(running(command, f"{url}/health"))
                turn = project.ask(f"{_TASKS[at % 4]} {at}", seconds=seconds, resumes=resumes)
                waits.get(case, []).append(turn)
    rows = [[case, _wait(alone), _wait(ours, alone)] for case, (alone, ours) in waits.items()]
    return table(["second launch", "server alone", "with earlyfill"], rows)


def _wait(turn: Turn, alone: Turn | None = None) -> str:
    factor = f" ({number(alone.seconds / turn.seconds)}×)" if alone else ""
    return f"{turn.seconds:.{1 + (turn.seconds < 10)}f} s{factor}"


def _shown(row: list[str]) -> list[str]:
    click.echo(" | ".join(row))
    return row
