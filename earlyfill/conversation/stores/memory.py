"""A store that lasts as long as the process."""

import time

from .interface import Record, StaleRecordError


class MemoryStore:
    def __init__(self, retention: float) -> None:
        self._retention = retention
        self._records: dict[str, tuple[Record, float]] = {}

    async def load(self, conversation: str) -> Record | None:
        return self._records[conversation][0] if conversation in self._records else None

    async def save(self, conversation: str, record: Record) -> None:
        stored = await self.load(conversation)
        if record.revision != (stored.revision if stored else 0) + 1:
            raise StaleRecordError
        self._records[conversation] = record, time.time()

    async def delete(self, conversation: str) -> None:
        self._records.pop(conversation, None)

    async def expire(self) -> None:
        oldest = time.time() - self._retention
        self._records = {id: saved for id, saved in self._records.items() if saved[1] >= oldest}

    async def close(self) -> None:
        self._records.clear()
