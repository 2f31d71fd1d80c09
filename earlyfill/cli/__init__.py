"""This package is the `earlyfill` command."""

import signal
from contextlib import suppress
from typing import Any

import click

from ..errors import SetupError
from .bench import bench
from .chat import chat
from .conversations import conversations
from .run import prefixes, run
from .serve import demo, doctor, serve


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except SetupError as error:
            raise click.ClickException(str(error)) from None


@click.group(
    cls=_Commands,
    commands=[serve, demo, run, chat, bench, doctor, conversations, prefixes],
    context_settings={
        "show_default": True,
        "help_option_names": ["-h", "--help"],
        "max_content_width": 100,
    },
)
@click.version_option(package_name="earlyfill")
def main() -> None:
    """A chat service that computes the prompt while the user is still typing it."""
    # As Ctrl-C does, SIGTERM then runs the clean-ups, such as stopping a server that we started.
    with suppress(ValueError):  # not on the main thread
        signal.signal(signal.SIGTERM, signal.default_int_handler)
