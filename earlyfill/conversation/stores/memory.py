"""A store that lasts as long as the process."""

import time
from dataclasses import replace

from .interface import Record, StaleRecordError


class MemoryStore:
    def __init__(self, retention: float) -> None:
        self._retention = retention
        self._records: dict[str, Record] = {}

    async def load(self, conversation: str) -> Record | None:
        return self._records.get(conversation)

    async def save(self, conversation: str, record: Record) -> None:
        stored = await self.load(conversation)
        if record.revision != (stored.revision if stored else 0) + 1:
            raise StaleRecordError
        self._records[conversation] = replace(record, expires=time.time() + self._retention)

    async def delete(self, conversation: str) -> None:
        self._records.pop(conversation, None)

    async def expire(self) -> None:
        self._records = {id: each for id, each in self._records.items() if not each.is_expired}

    async def close(self) -> None:
        self._records.clear()
