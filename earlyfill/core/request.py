"""A conversation as a model is asked it."""

from collections.abc import Iterable
from typing import Literal, NamedTuple, TypeAlias


class Message(NamedTuple):
    role: Literal["system", "user", "assistant"]
    content: str


Chat: TypeAlias = tuple[Message, ...]


def build_chat(system: str | None, history: Iterable[tuple[str, str]], text: str) -> Chat:
    """Made of text alone, so that a prompt never depends on what a cache happens to hold."""
    messages = [] if system is None else [Message("system", system)]
    for asked, reply in history:
        messages += [Message("user", asked), Message("assistant", reply)]
    return (*messages, Message("user", text))


def with_context(context: str, text: str) -> str:
    return f"{context}\n\n{text}" if context else text
