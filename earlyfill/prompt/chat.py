"""A conversation as a model is asked it."""

from collections.abc import Iterable
from typing import Literal, NamedTuple, TypeAlias

from ..protocol import Turn


class Message(NamedTuple):
    role: Literal["system", "user", "assistant"]
    content: str


Chat: TypeAlias = tuple[Message, ...]


def build_chat(system: str | None, history: Iterable[Turn], text: str) -> Chat:
    """Made of text alone, so that a prompt never depends on what a cache happens to hold."""
    messages = [] if system is None else [Message("system", system)]
    for turn in history:
        messages += [Message("user", turn.text), Message("assistant", turn.reply)]
    return (*messages, Message("user", text))
