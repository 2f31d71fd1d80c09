"""This module saves the caches of submitted text in files, to outlast an eviction or a restart."""

import asyncio
import hashlib
import logging
import os
import re
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from ..errors import explained
from ..metrics import Metrics
from .runners.interface import Chunk, ExportingRunner
from .sequence import Snapshot

log = logging.getLogger(__name__)

_VERSION = "1"
_OUR_NAMES = re.compile(r"[0-9a-f]{32}\.kv(\.part)?")
_MOST_WAITING = 16  # snapshots; each may keep an evicted cache in memory until it is written


class DiskKVCache:
    """Each conversation has one file. A file only saves time, so its faults are never raised."""

    def __init__(
        self,
        folder: Path,
        limit: int,
        max_age: float,
        runner: ExportingRunner[Any],
        metrics: Metrics,
    ) -> None:
        self._folder, self._limit, self._max_age = folder, limit, max_age
        self._runner = runner
        self._events = metrics.cache_files
        self._waiting: dict[str, Snapshot] = {}
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="earlyfill-cache-writer")
        self._reader = ThreadPoolExecutor(1, thread_name_prefix="earlyfill-cache-reader")
        # Any change of weights, revision, type or arithmetic shows in the bits of some logits.
        (logits,) = runner.run([Chunk(runner.new_cache(), 0, range(8), [7])])
        self._model = hashlib.sha256(logits.tobytes()).hexdigest()
        with explained(f"Can't use the cache folder {folder}"):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._prune(0)

    def save(self, conversation: str, snapshot: Snapshot) -> None:
        if len(self._waiting) >= _MOST_WAITING and conversation not in self._waiting:
            self._events.labels("skipped").inc()
            return
        self._waiting[conversation] = snapshot
        self._writer.submit(self._write, conversation)

    def erase(self, conversation: str) -> None:
        self._waiting.pop(conversation, None)
        self._writer.submit(self._path(conversation).unlink, missing_ok=True)

    def expire(self) -> None:
        self._writer.submit(self._expire)

    async def load(self, conversation: str) -> Snapshot | None:
        return await asyncio.wrap_future(self._reader.submit(self._read, conversation))

    def close(self) -> None:
        self._writer.shutdown()
        self._reader.shutdown()

    def _path(self, conversation: str) -> Path:
        return self._folder / f"{conversation}.kv"

    def _label(self, conversation: str, tensors: dict[str, Any]) -> dict[str, str]:
        checksum = zlib.crc32(tensors["cache"], zlib.crc32(tensors["tokens"]))
        about = {"model": self._model, "conversation": conversation, "crc32": str(checksum)}
        return {"earlyfill": _VERSION, **about}

    def _write(self, conversation: str) -> None:
        if not (snapshot := self._waiting.pop(conversation, None)):
            return
        path = self._path(conversation)
        part = path.with_suffix(".kv.part")
        try:
            cache = self._runner.export(snapshot.cache, len(snapshot.tokens))
            tensors: dict[str, Any] = {
                "tokens": np.array(snapshot.tokens, np.int64),
                "cache": cache,
            }
            size = sum(each.nbytes for each in tensors.values()) + 1024  # with the header
            if size > self._limit:
                self._events.labels("skipped").inc()
                path.unlink(missing_ok=True)  # it may hold turns that were since replaced
                return
            self._prune(size, replacing=path)
            save_file(tensors, part, self._label(conversation, tensors))
            part.chmod(0o600)
            part.replace(path)
            self._events.labels("written").inc()
        except Exception as error:
            log.warning("Can't write a cache file: %s", error)
            self._events.labels("failed").inc()
            with suppress(OSError):
                part.unlink()

    def _expire(self) -> None:
        try:
            self._prune(0)
        except OSError as error:
            log.warning("Can't delete old cache files: %s", error)

    def _read(self, conversation: str) -> Snapshot | None:
        path = self._path(conversation)
        if not path.exists():
            return None
        try:
            with safe_open(path, "numpy") as file:
                tensors = {name: file.get_tensor(name) for name in ("tokens", "cache")}
                if file.metadata() != self._label(conversation, tensors):
                    raise ValueError("it is damaged, or from another model or version")
            snapshot = Snapshot(tensors["tokens"].tolist(), self._runner.restore(tensors["cache"]))
            os.utime(path, (time.time(), path.stat().st_mtime))  # its age counts from its turn
        except Exception as error:
            log.warning("Ignoring the cache file %s: %s", path.name, error)
            self._events.labels("ignored").inc()
            return None
        self._events.labels("read").inc()
        return snapshot

    def _prune(self, needed: int, replacing: Path | None = None) -> None:
        """Delete expired files, and the least recently used until `needed` more bytes fit."""
        ours = (path for path in self._folder.iterdir() if _OUR_NAMES.fullmatch(path.name))
        files = {path: path.stat() for path in ours if path != replacing}
        for path in sorted(
            files, key=lambda path: -max(files[path].st_atime, files[path].st_mtime)
        ):
            needed += files[path].st_size
            expired = time.time() - files[path].st_mtime > self._max_age
            if needed > self._limit or expired or path.suffix == ".part":
                path.unlink(missing_ok=True)
