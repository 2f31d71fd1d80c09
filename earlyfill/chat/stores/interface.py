"""This module says what a conversation needs from a store."""

import math
import re
import time
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from pydantic import BaseModel

from ...core import Usage

_TITLE_CHARS = 100
# The widget puts attached files before the question, as client/attachments.ts writes them.
_FILE = re.compile(r"File: [^\n]+\n(`{3,})\n.*?\n\1\n\n", re.DOTALL)


class StoredTurn(BaseModel, frozen=True):
    """The stores save a finished turn as this model's JSON, so that is part of their formats."""

    id: str
    text: str
    reply: str
    reason: Literal["stop", "length", "cancelled"]
    stats: Usage
    context: str = ""
    reasoning: str = ""

    def shown(self) -> dict[str, Any]:
        """Return the fields of an earlier turn that clients and hooks may see."""
        return self.model_dump(include={"id", "text", "reply", "reason"})

    @property
    def title(self) -> str:
        return title_of(self.text)


def title_of(text: str) -> str:
    """Return the question's first line, or with no question, the first file's name."""
    start = 0
    while file := _FILE.match(text, start):
        start = file.end()
    question = text[start:].strip() or text.removeprefix("File: ")
    return question.partition("\n")[0][:_TITLE_CHARS]


class Listed(NamedTuple):
    id: str
    title: str  # of the first turn
    saved: float | None  # a Unix time


@dataclass(frozen=True)
class Record:
    owner: str
    revision: int  # how many times it has been saved
    turns: list[StoredTurn]
    expires: float = field(default=math.inf, compare=False)  # a Unix time

    @property
    def is_expired(self) -> bool:
        return time.time() >= self.expires


class StaleRecordError(Exception):
    """Another server has changed or deleted the conversation."""


class NotErasedError(Exception):
    """The conversation is deleted, but its text is still in a file. The store will keep trying."""


class Store(Protocol):
    """A store knows a conversation by its public id, and never sees the session that opens it."""

    async def load(self, conversation: str) -> Record | None: ...

    async def save(self, conversation: str, record: Record) -> None:
        """Save the record's last turn durably and in one step, and drop any turns after it.

        The earlier turns are stored already. Raise StaleRecordError unless the stored revision
        is the one before the record's.
        """

    async def list_conversations(self, owner: str, count: int) -> list[Listed]:
        """Return a signed-in user's conversations that haven't expired, the last saved first."""

    async def saved_times(self) -> dict[str, float | None]:
        """Map every conversation's id to the Unix time of its last save, where that is known."""

    async def delete(self, conversation: str) -> None:
        """Delete a conversation. Raise NotErasedError if its text is still in a file."""

    async def expire(self) -> None:
        """Delete the conversations whose last turn is older than the retention."""

    async def check(self) -> None:
        """Make a write that leaves no trace. It raises whatever a save would raise now."""

    async def close(self) -> None: ...
