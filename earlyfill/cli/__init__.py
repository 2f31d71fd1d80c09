"""This package is the `earlyfill` command."""

import signal
from contextlib import suppress
from importlib import import_module
from typing import Any

import click

from ..errors import SetupError

# Each command's module is imported on demand, so that `run` can start its program at once.
_MODULES = {
    **{"run": "run", "warm": "warm", "prefixes": "prefixes"},
    **{"serve": "serve", "demo": "serve", "doctor": "serve"},
    **{"chat": "chat", "bench": "bench", "conversations": "conversations"},
}


class _Commands(click.Group):
    def list_commands(self, context: click.Context) -> list[str]:
        return sorted(_MODULES)

    def get_command(self, context: click.Context, name: str) -> click.Command | None:
        module = import_module(f".{_MODULES[name]}", __name__) if name in _MODULES else None
        return getattr(module, name, None)

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except SetupError as error:
            raise click.ClickException(str(error)) from None


@click.group(
    cls=_Commands,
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
