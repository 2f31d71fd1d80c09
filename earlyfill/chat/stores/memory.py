"""This store keeps conversations in memory, so it lasts only as long as the process."""

import time
from dataclasses import replace

from .interface import Listed, Record, StaleRecordError


class MemoryStore:
    def __init__(self, retention: float) -> None:
        self._retention = retention
        self._records: dict[str, Record] = {}
        self._saved: dict[str, float] = {}

    async def load(self, conversation: str) -> Record | None:
        return self._records.get(conversation)

    async def save(self, conversation: str, record: Record) -> None:
        stored = await self.load(conversation)
        if record.revision != (stored.revision if stored else 0) + 1:
            raise StaleRecordError
        self._records[conversation] = replace(record, expires=time.time() + self._retention)
        self._saved[conversation] = time.time()

    async def list_conversations(self, owner: str, count: int) -> list[Listed]:
        found = [
            Listed(id, each.turns[0].title, self._saved[id])
            for id, each in self._records.items()
            if each.owner == owner and not each.is_expired
        ]
        return sorted(found, key=lambda each: self._saved[each.id], reverse=True)[:count]

    async def saved_times(self) -> dict[str, float | None]:
        return dict(self._saved)

    async def delete(self, conversation: str) -> None:
        self._records.pop(conversation, None)
        self._saved.pop(conversation, None)

    async def expire(self) -> None:
        for id in [id for id, each in self._records.items() if each.is_expired]:
            await self.delete(id)

    async def check(self) -> None:
        """Do nothing, since a write to memory always succeeds."""

    async def close(self) -> None:
        self._records.clear()
