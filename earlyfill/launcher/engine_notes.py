"""earlyfill's processes on one machine leave each other notes on how they have used an engine."""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

from pydantic import BaseModel

from ..private_files import cache_folder, name_for, read_as, write_whole


class Note(BaseModel):
    version: Literal[1] = 1
    last_use: str | None = None  # the engine's mark
    seen_at: float = 0  # when it was first seen, as a Unix time
    left_by: str = ""  # the prefix whose session or warm-up has ended there; none for a stranger
    was_advised: bool = False  # the user has been told of slot files


class EngineNotes:
    """A note that can't be written costs only a warm-up, so none of this raises."""

    def __init__(self, urls: Sequence[str]) -> None:
        self._path = cache_folder("engines") / f"{name_for(*urls)}.json"
        self.lock, self._sign = self._path.with_suffix(".lock"), self._path.with_suffix(".sign")

    def read(self) -> Note:
        return read_as(Note, self._path) or Note()

    def update(self, **fields: object) -> None:
        with suppress(OSError):
            write_whole(
                self._path, self.read().model_copy(update=fields).model_dump_json().encode()
            )

    def note_use(self, last_use: str | None, left_by: str = "") -> None:
        self.update(last_use=last_use, seen_at=time.time(), left_by=left_by)

    def sign(self) -> None:
        """A launch is about to use the engine, so `earlyfill warm` must keep out of its way."""
        with suppress(OSError):
            write_whole(self._sign, b"")

    @property
    def signed_at(self) -> float:
        with suppress(OSError):
            return self._sign.stat().st_mtime
        return 0
