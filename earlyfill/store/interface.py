"""What a session needs of a store."""

from typing import Protocol

from ..protocol import Stats, Turn


class StoredTurn(Turn):
    stats: Stats


class Store(Protocol):
    async def load(self, session: str) -> list[StoredTurn]:
        """The conversation's turns, oldest first; none if the session is unknown."""

    async def save(self, session: str, position: int, turn: StoredTurn) -> None:
        """In one step, drop the turns from `position` on and put this one there."""

    async def delete(self, session: str) -> None: ...
