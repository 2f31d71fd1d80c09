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
from ..launcher.program import run_program
from ..launcher.server_thread import Server, ServerThread
from ..launcher.variables import variables_for
from ..listening import address, listen
from ..settings import Settings, is_loopback
from .flags import SettingsCommand, read_settings


class LaunchSettings(Settings):
    port: int = Field(0, ge=0, le=65535)


@click.command(cls=SettingsCommand, context_settings={"allow_interspersed_args": False})
@click.option(
    "--log-file",
    type=click.Path(dir_okay=False, path_type=Path),
    help="A file for the log, which otherwise goes nowhere.",
)
@click.argument("command", nargs=-1, required=True)
def run(command: tuple[str, ...], log_file: Path | None, **flags: Any) -> None:
    """Run a terminal agent, and warm its instructions while you type.

    The program gets the address of a proxy in OPENAI_BASE_URL, ANTHROPIC_BASE_URL and OLLAMA_HOST,
    as far as the engine has those APIs and you haven't set another. Give --port if it reads its
    address from a file. For example:

    earlyfill run --backend ollama --backend-url http://127.0.0.1:11434 -- opencode
    """
    environment = dict(os.environ)  # before any library adds to it
    fixed = {"api": True, "store": "memory", "shutdown_seconds": 0, "holdout": 0}
    settings = read_settings(flags | fixed, LaunchSettings)
    if not is_loopback(settings.host):
        raise SetupError("earlyfill run serves only this machine, so --host must be on loopback.")
    if not (shutil.which(command[0]) or Path(command[0]).exists()):
        click.echo(f"earlyfill: can't find the program {command[0]}", err=True)
        exit_as(NOT_FOUND)
    with explained(f"Can't write to {log_file}"):
        handler = logging.FileHandler(log_file) if log_file else logging.NullHandler()

    def make_server() -> Server:
        from ..launcher.server import ProgramServer
        from .logs import start_logging

        start_logging(settings, handler)
        return ProgramServer(settings, command, current_folder())

    with listen(settings) as listener:
        server = ServerThread(make_server, listener)
        if not settings.backend_url:  # then a model may be downloaded
            server.prepare()
        variables = variables_for(environment, settings, address(listener))
        code = run_program(command, variables.values, server)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # so that Ctrl+C skips the saving
        summary = server.close()
    if variables.left:
        summary += f" {' and '.join(variables.left)} stayed at the address that you had set."
    with suppress(OSError):  # the terminal may have gone
        click.echo(summary, err=True)
    exit_as(code, at_once=server.is_running)
