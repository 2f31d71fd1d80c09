"""This store keeps conversations in one SQLite file."""

import asyncio
import logging
import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from ...errors import explained
from .interface import Listed, NotErasedError, Record, StaleRecordError, StoredTurn

log = logging.getLogger(__name__)

_Result = TypeVar("_Result")

_LOCK_SECONDS = 5  # how long each operation waits for another program's lock
_ERASE_SECONDS = 2  # how long a delete waits for another program to stop reading
_POLL_SECONDS = 0.05
_PROBE_BYTES = 16_384  # about as much as a long turn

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
# Version 1 files may lack it, and are read the same with it.
_INDEX = "CREATE INDEX IF NOT EXISTS conversations_by_owner ON conversations (owner, saved)"
_SETTINGS = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
PRAGMA foreign_keys = ON;
PRAGMA secure_delete = ON;
"""


class SqliteStore:
    """One thread does all the work. It never waits for a lock, which would stall everyone."""

    def __init__(self, path: Path, retention: float, read_only: bool = False) -> None:
        self._retention = retention
        self._is_log_stale = False
        self._erasing: asyncio.Task[None] | None = None
        self._checking: asyncio.Task[None] | None = None
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="earlyfill-store")
        with explained(f"Can't open the store {path}"):
            if read_only:
                address = f"{path.resolve().as_uri()}?mode=ro"
                self._db = sqlite3.connect(address, uri=True, check_same_thread=False)
                self._check_format()
                return
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(mode=0o600)
            self._db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            self._check_format()
            self._db.executescript(_SETTINGS)
            self._db.execute(_INDEX)
            self._expire()
            self._db.execute("PRAGMA busy_timeout = 0")
            self._empty_log()  # a crash may have left deleted text in it

    async def load(self, conversation: str) -> Record | None:
        return await self._run(self._load, conversation)

    async def save(self, conversation: str, record: Record) -> None:
        await self._run(self._save, conversation, record)

    async def list_conversations(self, owner: str, count: int) -> list[Listed]:
        return await self._run(self._list, owner, count)

    async def saved_times(self) -> dict[str, float | None]:
        return await self._run(
            lambda: dict(self._db.execute("SELECT id, saved FROM conversations"))
        )

    async def delete(self, conversation: str) -> None:
        if await self._run(self._delete, "id = ?", conversation):
            erased, _ = await asyncio.wait([self._erase()], timeout=_ERASE_SECONDS)
            if not erased:
                raise NotErasedError

    async def expire(self) -> None:
        if await self._run(self._expire) or self._is_log_stale:
            await asyncio.wait([self._erase()], timeout=_ERASE_SECONDS)

    async def check(self) -> None:
        if not self._checking or self._checking.done():  # so that saves queue behind just one
            self._checking = asyncio.create_task(self._run(self._write_probe))
            self._checking.add_done_callback(lambda task: task.cancelled() or task.exception())
        await asyncio.shield(self._checking)

    async def close(self) -> None:
        for task in filter(None, (self._erasing, self._checking)):
            task.cancel()
        await self._run(self._db.close)
        self._thread.shutdown()

    async def _run(self, work: Callable[..., _Result], *args: Any) -> _Result:
        deadline = time.monotonic() + _LOCK_SECONDS
        while True:
            try:
                return await asyncio.wrap_future(self._thread.submit(work, *args))
            except sqlite3.OperationalError as error:
                is_locked = error.sqlite_errorname.startswith("SQLITE_BUSY")
                if not is_locked or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(_POLL_SECONDS)

    def _erase(self) -> asyncio.Task[None]:
        """Keep trying to empty the log, which holds deleted text. Any reader prevents that."""

        async def keep_trying() -> None:
            while self._is_log_stale:
                try:
                    await self._run(self._empty_log)
                except sqlite3.Error as error:
                    log.warning("Can't erase deleted text from the store's log: %s", error)
                    await asyncio.sleep(_LOCK_SECONDS)
                await asyncio.sleep(_POLL_SECONDS * self._is_log_stale)

        if not self._erasing or self._erasing.done():
            self._erasing = asyncio.create_task(keep_trying())
        return self._erasing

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
            "SELECT owner, revision, saved, turn FROM conversations "
            "JOIN turns ON conversation = id WHERE id = ? ORDER BY position",
            [conversation],
        ).fetchall()
        if not rows:
            return None
        owner, revision, saved, _ = rows[0]
        turns = [StoredTurn.model_validate_json(turn) for *_, turn in rows]
        return Record(owner, revision, turns, saved + self._retention)

    def _list(self, owner: str, count: int) -> list[Listed]:
        rows = self._db.execute(
            "SELECT id, turn, saved FROM conversations JOIN turns ON conversation = id "
            "WHERE owner = ? AND saved > ? AND position = 0 ORDER BY saved DESC LIMIT ?",
            [owner, time.time() - self._retention, count],
        )
        return [Listed(id, StoredTurn.model_validate_json(t).title, at) for id, t, at in rows]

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

    def _write_probe(self) -> None:
        """Write and delete a row, since only a write that changes pages can find a full disk."""
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            self._db.execute("INSERT INTO conversations VALUES ('', ?, 0, 0)", ["." * _PROBE_BYTES])
            self._db.execute("DELETE FROM conversations WHERE id = ''")

    def _expire(self) -> bool:
        return self._delete("saved < ?", time.time() - self._retention)

    def _delete(self, condition: str, value: object) -> bool:
        deleted = self._db.execute(f"DELETE FROM conversations WHERE {condition}", [value]).rowcount
        self._is_log_stale |= deleted > 0
        return deleted > 0

    def _empty_log(self) -> None:
        is_blocked, *_ = self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
        self._is_log_stale = bool(is_blocked)
