"""This module defines `run`. It imports little, so that the program starts at once."""

import logging
import os
import shutil
import signal
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
from pydantic import Field

from ..errors import SetupError, explained
from ..launcher.commands import current_folder
from ..launcher.leader import NOT_FOUND, exit_as
from ..launcher.preparation import Preparation
from ..launcher.program import run_program
from ..launcher.server_thread import Server, ServerThread
from ..listening import address, listen
from ..settings import Settings, is_loopback
from .flags import UNIDENTIFIED, SettingsCommand, is_given, read_settings


class LaunchSettings(Settings):
    port: int = Field(0, ge=0, le=65535)


_FIXED = {"api": True, "store": "memory", "shutdown_seconds": 0, "holdout": 0}
_SHOWN = {
    "model": "The model, if the engine has several.",
    "backend_url": "The engine's address, if it isn't on its usual port.",
    "backend": "Which engine that is, if earlyfill can't tell. local is the embedded one.",
    "remember_chats": "Keep each chat's last request on disk, so that a resumed one is quick too.",
    "port": "A fixed port, for a program that reads its address from a file.",
}


@click.command(
    cls=SettingsCommand,
    shown=_SHOWN,
    context_settings={"allow_interspersed_args": False},
    epilog="The flags of `earlyfill serve` work too. A key goes in EARLYFILL_BACKEND_KEY.",
)
@click.option(
    "--log-file",
    type=click.Path(dir_okay=False, path_type=Path),
    help="A file for the log, which otherwise goes nowhere.",
)
@click.argument("command", nargs=-1, required=True)
def run(command: tuple[str, ...], log_file: Path | None, **flags: Any) -> None:
    """Run a terminal agent on your local model, and warm its instructions while you type.

    \b
    earlyfill run -- claude

    It finds Ollama, llama-server, LM Studio, llama-swap, mlx_lm.server or vLLM, and sets up claude,
    codex, opencode, pi or qwen for this launch alone. Any other program gets the address of a proxy
    in OPENAI_BASE_URL, ANTHROPIC_BASE_URL and OLLAMA_HOST.
    """
    if not (shutil.which(command[0]) or Path(command[0]).exists()):
        click.echo(f"earlyfill: can't find the program {command[0]}", err=True)
        exit_as(NOT_FOUND)
    prepared = _prepare(command, flags | _FIXED)
    settings = prepared.settings
    with explained(f"Can't write to {log_file}"):
        handler = logging.FileHandler(log_file) if log_file else logging.NullHandler()

    def make_server() -> Server:
        from ..launcher.prefix_files import PrefixFile
        from ..launcher.server import ProgramServer
        from .logs import start_logging

        start_logging(settings, handler)
        return ProgramServer(
            settings, PrefixFile(command, current_folder(), settings, prepared.model)
        )

    with listen(settings) as listener:
        server = ServerThread(make_server, listener)
        if not settings.backend_url:  # then a model may be downloaded
            server.prepare()
        whole_command, variables = prepared.launch(address(listener))
        code = run_program(whole_command, variables.values, server)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # so that Ctrl+C skips the saving
        summary = [server.close()]
    if variables.left:
        summary.append(f"{' and '.join(variables.left)} stayed at the address that you had set.")
    summary.append(prepared.short_context(is_after=True))  # the program may have drawn over it
    with suppress(OSError):  # the terminal may have gone
        click.echo(" ".join(filter(None, summary)), err=True)
    exit_as(code, at_once=server.is_running)


def _prepare(command: tuple[str, ...], flags: dict[str, Any]) -> Preparation:
    def read(**found: Any) -> Settings:
        return read_settings(flags | found, LaunchSettings)

    environment, has_backend = dict(os.environ), is_given(flags, "backend")
    given = read() if has_backend else read(backend="llama-server")  # which takes any flag
    if not is_loopback(given.host):
        raise SetupError("earlyfill run serves only this machine, so --host must be on loopback.")
    prepared = Preparation.of(command, environment, given, has_backend, read)
    is_unknown = not has_backend and prepared.engine and prepared.engine.backend == "openai"
    remarks = [UNIDENTIFIED.format(prepared.engine.place) if is_unknown and prepared.engine else ""]
    for line in filter(None, [*remarks, prepared.short_context()]):
        click.echo(f"earlyfill: {line}", err=True)
    return prepared
