"""This module defines `serve`, `demo` and `doctor`, the commands that take server settings."""

import asyncio
import ctypes
import gc
from contextlib import suppress
from typing import Any

import click

from ..api.app import create_app
from ..api.listener import allow_more_files, create_server
from ..doctor import examine
from ..listening import address, listen
from ..settings import Settings
from .flags import SettingsCommand, read_identified
from .logs import start_logging


@click.command(cls=SettingsCommand)
def serve(**flags: Any) -> None:
    """Run the service, with a chat page at /."""
    _run(read_identified(flags), demo=False)


@click.command(cls=SettingsCommand)
def demo(**flags: Any) -> None:
    """Run the service, with a page that shows and measures the wait."""
    _run(read_identified(flags), demo=True)


def _run(settings: Settings, demo: bool) -> None:
    start_logging(settings)
    allow_more_files()
    with listen(settings) as listener:
        server = create_server(create_app(settings, demo=demo), settings)
        _settle_memory()
        name = settings.embedded_model if settings.backend == "local" else settings.backend
        click.echo(f"Serving {name} at {address(listener)}")
        with suppress(KeyboardInterrupt):  # uvicorn raises it again after shutting down
            server.run([listener])


def _settle_memory() -> None:
    gc.collect()
    gc.freeze()  # a later collection over all that torch imported would pause a reply
    with suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)  # glibc would keep what loading the model has freed


@click.command(cls=SettingsCommand)
def doctor(**flags: Any) -> None:
    """Check that early prefill helps on a model or a backend.

    It tests that warming shortens the wait and that an edit leaves the reply the same. It takes
    the flags of serve, and exits with 1 if a check fails.
    """
    settings = read_identified(flags | {"log_format": flags["log_format"] or "text"})
    start_logging(settings)
    findings = asyncio.run(examine(settings))
    for verdict, text in findings:
        colour = {"ok": "green", "note": "yellow", "FAIL": "red"}[verdict]
        click.echo(f"{click.style(verdict.ljust(4), colour)}  {text}")
    if any(verdict == "FAIL" for verdict, _ in findings):
        raise SystemExit(1)
