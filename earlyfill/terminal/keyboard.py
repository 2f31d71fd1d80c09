"""The keyboard between two prompts."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from prompt_toolkit.input import Input
from prompt_toolkit.input.typeahead import store_typeahead
from prompt_toolkit.keys import Keys


@contextmanager
def catching_interrupts(keyboard: Input) -> Iterator[asyncio.Event]:
    """Ctrl-C sets the event, and signals no process. Other keys wait for the next prompt."""
    interrupted = asyncio.Event()

    def read() -> None:
        for press in keyboard.read_keys():
            if press.key == Keys.ControlC:
                interrupted.set()
            else:
                store_typeahead(keyboard, [press])

    with keyboard.raw_mode(), keyboard.attach(read):
        yield interrupted
