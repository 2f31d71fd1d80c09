"""`earlyfill doctor`."""

import asyncio
from typing import Any

import click

from ..doctor import examine
from .flags import SettingsCommand, read_settings
from .logs import start_logging


@click.command(cls=SettingsCommand)
def doctor(**flags: Any) -> None:
    """Check that early prefill helps on a model or a backend.

    It tests that warming shortens the wait and that an edit leaves the reply the same. It takes
    the flags of serve, and exits with 1 if a check fails.
    """
    settings = read_settings(flags | {"log_format": flags["log_format"] or "text"})
    start_logging(settings)
    findings = asyncio.run(examine(settings))
    for verdict, text in findings:
        colour = {"ok": "green", "note": "yellow", "FAIL": "red"}[verdict]
        click.echo(f"{click.style(verdict.ljust(4), colour)}  {text}")
    if any(verdict == "FAIL" for verdict, _ in findings):
        raise SystemExit(1)
