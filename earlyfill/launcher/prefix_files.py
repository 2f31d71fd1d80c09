"""Each command in each folder has one file, with the prefix of its last launch."""

import hashlib
import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from platformdirs import user_cache_path
from pydantic import AwareDatetime, BaseModel, Field, ValidationError

from ..text import well_formed
from ..wire.interface import Headers, Json
from .keys import KeySource

MOST_BYTES, MOST_FILES = 2**20, 64
_EARLIEST, _LATEST = (datetime(year, 1, 1, tzinfo=UTC) for year in (1971, 3000))  # in any zone


class SavedPrefix(BaseModel):
    version: Literal[1]
    program: str  # without its arguments, which may hold a message or a key
    folder: str
    saved_at: AwareDatetime = Field(gt=_EARLIEST, lt=_LATEST)
    route: str
    headers: Headers  # only those that name a version of the API
    body: Json
    is_streamed: bool
    keys: list[KeySource]
    waits_for_side: bool  # it sends its message only when a side request has been answered


class PrefixFile:
    def __init__(self, command: Sequence[str], folder: Path) -> None:
        # An argument of several words is a message, and another one leaves the prefix the same.
        words = [command[0], *(each if len(each.split()) == 1 else "" for each in command[1:])]
        name = hashlib.sha256(b"\0".join(map(os.fsencode, [str(folder), *words]))).hexdigest()[:32]
        self.program, self.folder = well_formed(Path(command[0]).name), well_formed(str(folder))
        self._path = prefix_folder() / f"{name}.json"

    def load(self) -> SavedPrefix | None:
        return read_prefix(self._path)

    def save(self, prefix: SavedPrefix) -> None:
        """Replace the file in one step, and delete the oldest ones. This may raise OSError."""
        if len(data := prefix.model_dump_json().encode()) > MOST_BYTES:
            self._path.unlink(missing_ok=True)
            raise OSError(0, f"it is over {MOST_BYTES:,} bytes")
        (folder := self._path.parent).mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:  # only its owner reads
            file.write(data)
        Path(file.name).replace(self._path)
        for path in prefix_paths()[MOST_FILES:]:
            path.unlink(missing_ok=True)


def prefix_folder() -> Path:
    return user_cache_path("earlyfill", appauthor=False) / "prefixes"


def prefix_paths() -> list[Path]:
    """Return the newest first."""
    times = {}
    for path in prefix_folder().glob("*"):
        with suppress(FileNotFoundError):  # another launch may have just deleted it
            times[path] = path.stat().st_mtime_ns
    return sorted(times, key=times.__getitem__, reverse=True)


def read_prefix(path: Path) -> SavedPrefix | None:
    """Return None if it is missing or damaged."""
    with suppress(OSError, ValidationError), path.open("rb") as file:
        return SavedPrefix.model_validate_json(file.read(MOST_BYTES))
    return None
