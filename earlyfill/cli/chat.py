"""This module defines `earlyfill chat`."""

import asyncio
import sys
from contextlib import nullcontext
from importlib.util import find_spec

import click

from ..bench.target import Target, reaching, start_server
from ..errors import EarlyfillError, SetupError
from ..protocol import MODES, Mode


@click.command()
@click.option("--url", help="A server that is already running; else it starts one.")
@click.option("--model", help="The model of the server that it starts.")
@click.option("--mode", type=click.Choice(MODES), help="Ask for less than the server's mode.")
def chat(url: str | None, model: str | None, mode: Mode | None) -> None:
    """Chat in the terminal, sending each key as you type it.

    A server that it starts takes its other settings from EARLYFILL_ variables.
    """
    if not find_spec("prompt_toolkit"):
        raise SetupError("earlyfill chat needs prompt-toolkit: pip install prompt-toolkit")
    from ..terminal import chat_in_terminal  # `serve` has no use for its 10 MB

    if url and model:
        raise click.UsageError("A running server has its own model: give --url or --model.")
    if not sys.stdin.isatty():
        raise SetupError("earlyfill chat needs a terminal. For scripts, use the Python client.")
    flags = [f"--model={model}"] if model else []
    with nullcontext(Target.at(url)) if url else start_server(flags) as target, reaching(target):
        try:
            asyncio.run(chat_in_terminal(target, mode))
        except EarlyfillError as error:
            raise SetupError(error.message) from None
