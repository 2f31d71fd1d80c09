"""What a conversation needs of a store."""

from typing import Any, Literal, NamedTuple, Protocol

from pydantic import BaseModel

from ...core import Usage


class StoredTurn(BaseModel, frozen=True):
    """Its JSON is part of the stores' formats."""

    id: str
    text: str
    reply: str
    reason: Literal["stop", "length", "cancelled"]
    stats: Usage
    context: str = ""
    reasoning: str = ""

    def shown(self) -> dict[str, Any]:
        """What clients and hooks are told of an earlier turn."""
        return self.model_dump(include={"id", "text", "reply", "reason"})


class Record(NamedTuple):
    owner: str
    revision: int  # how many times it has been saved
    turns: list[StoredTurn]


class StaleRecordError(Exception):
    """Another server has changed or deleted the conversation."""


class Store(Protocol):
    """Conversations go by their public id. A store never sees a session, which is their key."""

    async def load(self, conversation: str) -> Record | None: ...

    async def save(self, conversation: str, record: Record) -> None:
        """Durably and in one step. Only the last turn is new, and it drops any after it.

        Raises StaleRecordError unless the stored revision is the one before the record's.
        """

    async def delete(self, conversation: str) -> None: ...

    async def expire(self) -> None:
        """Delete the conversations whose last turn is older than the retention."""

    async def close(self) -> None: ...
