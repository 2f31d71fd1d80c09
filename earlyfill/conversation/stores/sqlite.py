"""A store in one SQLite file."""

import asyncio
import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from ...errors import explained
from .interface import Record, StaleRecordError, StoredTurn

_Result = TypeVar("_Result")

_APPLICATION = int.from_bytes(b"eFil")
_VERSION = 1
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS conversations (
    id TEXT PRIMARY KEY, owner TEXT NOT NULL, revision INTEGER NOT NULL, saved REAL NOT NULL
);
CREATE INDEX IF NOT EXISTS conversations_by_age ON conversations (saved);
CREATE TABLE IF NOT EXISTS turns (
    conversation TEXT NOT NULL REFERENCES conversations ON DELETE CASCADE,
    position INTEGER NOT NULL,
    turn TEXT NOT NULL,
    PRIMARY KEY (conversation, position)
);
PRAGMA application_id = {_APPLICATION};
PRAGMA user_version = {_VERSION};
COMMIT;
"""
_SETTINGS = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
PRAGMA foreign_keys = ON;
PRAGMA secure_delete = ON;
"""


class SqliteStore:
    """One thread does all its work, in the order asked."""

    def __init__(self, path: Path, retention: float) -> None:
        self._retention = retention
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="earlyfill-store")
        with explained(f"Can't open the store {path}"):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(mode=0o600)
            self._db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            self._check_format()
            self._db.executescript(_SETTINGS)
            self._expire()

    async def load(self, conversation: str) -> Record | None:
        return await self._run(self._load, conversation)

    async def save(self, conversation: str, record: Record) -> None:
        await self._run(self._save, conversation, record)

    async def delete(self, conversation: str) -> None:
        await self._run(self._erase, "DELETE FROM conversations WHERE id = ?", conversation)

    async def expire(self) -> None:
        await self._run(self._expire)

    async def close(self) -> None:
        await self._run(self._db.close)
        self._thread.shutdown()

    async def _run(self, work: Callable[..., _Result], *args: Any) -> _Result:
        return await asyncio.wrap_future(self._thread.submit(work, *args))

    def _check_format(self) -> None:
        application, version, tables = self._db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if not tables:
            self._db.executescript(_SCHEMA)
        elif application != _APPLICATION:
            raise ValueError("it is another program's database; give --store another path")
        elif version != _VERSION:
            raise ValueError(f"its format is version {version}, which needs a newer earlyfill")

    def _load(self, conversation: str) -> Record | None:
        rows = self._db.execute(
            "SELECT owner, revision, turn FROM conversations JOIN turns ON conversation = id "
            "WHERE id = ? ORDER BY position",
            [conversation],
        ).fetchall()
        turns = [StoredTurn.model_validate_json(turn) for _, _, turn in rows]
        return Record(rows[0][0], rows[0][1], turns) if rows else None

    def _save(self, conversation: str, record: Record) -> None:
        run, place = self._db.execute, (conversation, len(record.turns) - 1)
        with self._db:
            run("BEGIN IMMEDIATE")
            stored = run("SELECT revision FROM conversations WHERE id = ?", [conversation])
            if record.revision != (stored.fetchone() or [0])[0] + 1:
                raise StaleRecordError
            run(
                "INSERT INTO conversations VALUES (?, ?, ?, ?) ON CONFLICT (id) "
                "DO UPDATE SET revision = excluded.revision, saved = excluded.saved",
                [conversation, record.owner, record.revision, time.time()],
            )
            run("DELETE FROM turns WHERE conversation = ? AND position >= ?", place)
            run("INSERT INTO turns VALUES (?, ?, ?)", [*place, record.turns[-1].model_dump_json()])

    def _expire(self) -> None:
        self._erase("DELETE FROM conversations WHERE saved < ?", time.time() - self._retention)

    def _erase(self, statement: str, value: object) -> None:
        if self._db.execute(statement, [value]).rowcount:
            self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # the log still holds the text
