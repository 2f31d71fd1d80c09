"""A store that lasts as long as the process."""

from .interface import StoredTurn


class MemoryStore:
    def __init__(self) -> None:
        self._turns: dict[str, list[StoredTurn]] = {}

    async def load(self, session: str) -> list[StoredTurn]:
        return list(self._turns.get(session, ()))

    async def save(self, session: str, position: int, turn: StoredTurn) -> None:
        self._turns.setdefault(session, [])[position:] = [turn]

    async def delete(self, session: str) -> None:
        self._turns.pop(session, None)
