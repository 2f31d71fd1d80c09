"""Replies that are written before they are asked for."""

from collections.abc import Callable
from datetime import date

from ...core.request import Chat
from ...engine.jobs import Generation
from ..interface import Sampling


def prompt_key(chat: Chat, prefix: str) -> object:
    """Equal keys mean equal prompts, with no need to tokenise. Templates may insert the date."""
    return chat, prefix, date.today()


class Draft:
    """Its text is held back until it is adopted."""

    generation: Generation

    def __init__(self, key: object, prompt: list[int], sampling: Sampling) -> None:
        self.key = key
        self.prompt = prompt
        self.sampling = sampling
        self._held: list[str] = []
        self._write: Callable[[str], None] = self._held.append

    def receive(self, text: str) -> None:
        self._write(text)

    def adopt(self, write: Callable[[str], None]) -> None:
        self._write = write
        if self._held:
            write("".join(self._held))
