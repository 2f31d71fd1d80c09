"""Each command has one file for each folder and engine, with the prefix of its last launch."""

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

from ..backends.interface import LastSession
from ..settings import Settings
from ..text import well_formed
from ..wire.interface import Headers, Json
from .keys import KeySource
from .variables import address_of

MOST_BYTES, MOST_FILES = 2**20, 64
_EARLIEST, _LATEST = (datetime(year, 1, 1, tzinfo=UTC) for year in (1971, 3000))  # in any zone


class SavedPrefix(BaseModel):
    version: Literal[1, 2]
    program: str  # without its arguments, which may hold a message or a key
    folder: str
    engine: str = ""  # its kind and host, since version 2
    saved_at: AwareDatetime = Field(gt=_EARLIEST, lt=_LATEST)
    route: str
    headers: Headers  # only those that name a version of the API
    body: Json
    is_streamed: bool
    keys: list[KeySource]
    waits_for_title: bool | None = None  # whether it sends its message only after the title
    last_session: LastSession | None = None


class PrefixFile:
    def __init__(self, command: Sequence[str], folder: Path, settings: Settings) -> None:
        # An argument of several words is a message, and another one leaves the prefix the same.
        words = [command[0], *(each if len(each.split()) == 1 else "" for each in command[1:])]
        addresses = sorted(map(address_of, settings.backend_url))
        self.command, self.program = command, well_formed(Path(command[0]).name)
        self.folder = well_formed(str(folder))
        self.engine = " ".join([settings.backend, *(each.split("/")[2] for each in addresses)])
        self._path = _path_for(" ".join([settings.backend, *addresses]), str(folder), *words)
        self._version_1 = _path_for(str(folder), *words)

    def load(self) -> SavedPrefix | None:
        """A file of version 1 doesn't say which engine its keys were for, so they are left out."""
        if saved := read_prefix(self._path):
            return saved
        saved = read_prefix(self._version_1)
        return saved and saved.model_copy(update={"keys": []})

    def save(self, prefix: SavedPrefix) -> None:
        """Replace the file in one step, and delete the oldest ones. This may raise OSError."""
        if len(data := prefix.model_dump_json().encode()) > MOST_BYTES:
            self._path.unlink(missing_ok=True)
            raise OSError(0, f"it is over {MOST_BYTES:,} bytes")
        (folder := self._path.parent).mkdir(0o700, parents=True, exist_ok=True)
        descriptor, name = tempfile.mkstemp(dir=folder)  # only its owner can read it
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(data)
            Path(name).replace(self._path)
        finally:
            Path(name).unlink(missing_ok=True)
        self._version_1.unlink(missing_ok=True)
        for path in prefix_paths()[MOST_FILES:]:
            path.unlink(missing_ok=True)


def _path_for(*names: str) -> Path:
    digest = hashlib.sha256(b"\0".join(map(os.fsencode, names))).hexdigest()
    return prefix_folder() / f"{digest[:32]}.json"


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
