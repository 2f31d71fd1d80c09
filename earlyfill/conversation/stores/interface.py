"""What a session needs of a store."""

from typing import NamedTuple, Protocol

from ...protocol import Stats, Turn


class StoredTurn(Turn):
    stats: Stats
    context: str = ""
    reasoning: str = ""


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
