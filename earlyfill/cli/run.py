"""This module defines `run`, and `prefixes`, which shows and clears what `run` remembers."""

import logging
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from ..api.listener import address, listen
from ..errors import SetupError, explained
from ..launcher.leader import NOT_FOUND, exit_as
from ..launcher.prefix_files import PrefixFile, prefix_folder, prefix_paths, read_prefix
from ..launcher.program import run_program
from ..launcher.server import LaunchSettings, ProgramServer
from ..launcher.variables import variables_for
from ..settings import is_loopback
from .flags import SettingsCommand, read_settings
from .logs import start_logging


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
    start_logging(settings, handler)
    with listen(settings) as listener:
        server = ProgramServer(settings, listener, PrefixFile(command, _folder(), settings))
        variables = variables_for(environment, settings, address(listener))
        code = run_program(command, variables.values, server.note_key)
        summary = server.close()
    if variables.left:
        summary += f" {' and '.join(variables.left)} stayed at the address that you had set."
    with suppress(OSError):  # the terminal may have gone
        click.echo(summary, err=True)
    exit_as(code)


def _folder() -> Path:
    try:
        return Path.cwd()
    except FileNotFoundError:  # it has been deleted, which the program may not mind
        return Path(os.environ.get("PWD", ""))


@click.group()
def prefixes() -> None:
    """List or clear the prefixes that `earlyfill run` has saved."""


@prefixes.command("list")
def list_prefixes() -> None:
    """Print a line for each: its time, program, model, folder, file and engine."""
    for path in (paths := prefix_paths()):
        about = ["damaged"]
        if saved := read_prefix(path):
            when = f"{saved.saved_at.astimezone():%Y-%m-%d %H:%M}"
            about = [when, saved.program, str(saved.body.get("model")), saved.folder]
        about += [str(path), saved.engine if saved else ""]
        cells = (each if each.isprintable() else repr(each) for each in about)
        click.echo("\t".join(cells))
    if not paths:
        click.echo(f"There are none in {prefix_folder()}.", err=True)


@prefixes.command()
def clear() -> None:
    """Delete them all. Each program's next launch then saves its prefix again."""
    with explained(f"Can't clear {prefix_folder()}"):
        for path in (paths := prefix_paths()):
            path.unlink(missing_ok=True)
    click.echo(f"Deleted {len(paths)}.")
