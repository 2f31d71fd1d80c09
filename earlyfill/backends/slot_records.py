"""A slot file is in the engine's folder, and says nothing of itself. Its record here does."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Literal, Self, TypeAlias

from pydantic import BaseModel, Field

from ..private_files import cache_folder, name_for, newest_first, read_as, write_whole
from .fingerprint import Fingerprint, StoredFingerprint

FileKind: TypeAlias = Literal["prefix", "chat"]
Odds: TypeAlias = dict[int, float]  # the log probabilities of the likeliest next tokens

MOST_FILES = 8  # of each kind, for one engine


class SlotRecord(BaseModel):
    version: Literal[1] = 1
    url: str  # the engine's, without any password
    model: str
    kind: FileKind
    place: int = Field(ge=0, lt=MOST_FILES)
    name: str = ""  # of the prefix or the chat. With none, the file is waiting to be emptied.
    saved_at: float = Field(0, ge=0, lt=2**34)  # a Unix time, as is the next
    used_at: float = 0
    weights: str = ""
    process: str = ""  # the last of the engine's processes that is known to have had this prompt
    blocks: StoredFingerprint = StoredFingerprint()
    tokens: list[int] = []  # those in the file, and one more
    odds: Odds = {}  # after all of those; none if the engine reuses nothing of such a file
    size: int = 0
    seconds: float = 0  # that computing the prompt takes, if that has been seen
    folder: Path | None = None  # the engine's, if this user can reach it
    modified_ns: int = 0  # of the file there

    @cached_property
    def prompt(self) -> Fingerprint:
        return self.blocks.fingerprint()

    @property
    def file(self) -> str:
        """No route deletes a file, so the same few names are used again and again."""
        user = name_for(str(record_folder()), self.url)[:8]
        return f"earlyfill-{user}-{self.kind}-{self.place}.bin"

    @property
    def path(self) -> Path:
        return record_folder() / f"{self.file}.json"

    @property
    def is_changed(self) -> bool:
        """Tell whether the file is known not to be as it was saved."""
        if not self.folder:
            return False
        with suppress(OSError):
            about = (self.folder / self.file).stat()
            return (about.st_size, about.st_mtime_ns) != (self.size, self.modified_ns)
        return True

    def locate(self, path: Path) -> None:
        """The engine lets other users read what it writes."""
        with suppress(OSError):
            self.modified_ns, self.folder = path.stat().st_mtime_ns, path.parent
            path.chmod(0o600)

    def write(self) -> Self:
        """This may raise OSError."""
        write_whole(self.path, self.model_dump_json().encode())
        return self

    def void(self) -> None:
        """Delete the file, or else have it emptied at the next chance. This may raise OSError."""
        with suppress(OSError):
            if self.folder:
                (self.folder / self.file).unlink(missing_ok=True)
                return self.path.unlink(missing_ok=True)
        type(self)(url=self.url, model=self.model, kind=self.kind, place=self.place).write()
        return None


class SlotRecords:
    """These are one engine's records. Other processes write them too."""

    def __init__(self, url: str) -> None:
        self._url, self._changed_at, self._records = url, 0, list[SlotRecord]()

    def read(self, is_exact: bool = False) -> list[SlotRecord]:
        """Unless it must be exact, this costs one look at the folder while nothing changes."""
        changed_at = 0
        with suppress(OSError):
            changed_at = record_folder().stat().st_mtime_ns
        if is_exact or changed_at != self._changed_at:
            self._records = [each for each in all_records() if each.url == self._url]
            self._changed_at = changed_at
        return self._records


def record_folder() -> Path:
    return cache_folder("slots")


def all_records(kind: str = "") -> list[SlotRecord]:
    paths = (each for each in newest_first(record_folder()) if kind in each.name)
    return [*filter(None, (read_as(SlotRecord, each) for each in paths))]
