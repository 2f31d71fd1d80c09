"""A proxy may have no folder to write in, so its store is opened only if someone uses our chat."""

from functools import cached_property
from pathlib import Path

from .interface import Listed, Record
from .sqlite import SqliteStore


class LazyStore:
    def __init__(self, path: Path, retention: float) -> None:
        self._path, self._retention = path, retention

    async def load(self, conversation: str) -> Record | None:
        return await self._store.load(conversation)

    async def save(self, conversation: str, record: Record) -> None:
        await self._store.save(conversation, record)

    async def list_conversations(self, owner: str, count: int) -> list[Listed]:
        return await self._store.list_conversations(owner, count)

    async def saved_times(self) -> dict[str, float | None]:
        return await self._store.saved_times()

    async def delete(self, conversation: str) -> None:
        await self._store.delete(conversation)

    async def expire(self) -> None:
        if self._is_open or self._path.exists():
            await self._store.expire()

    async def check(self) -> None:
        if self._is_open:
            await self._store.check()

    async def close(self) -> None:
        if self._is_open:
            await self._store.close()

    @property
    def _is_open(self) -> bool:
        return "_store" in vars(self)

    @cached_property
    def _store(self) -> SqliteStore:
        return SqliteStore(self._path, self._retention)
