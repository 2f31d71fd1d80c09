"""The files in earlyfill's cache folder are for their owner alone, and are never half written."""

import hashlib
import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from platformdirs import user_cache_path
from pydantic import BaseModel, ValidationError

Model = TypeVar("Model", bound=BaseModel)

_PARTIAL, _WRITING_SECONDS = ".partial-", 60


def cache_folder(name: str) -> Path:
    return user_cache_path("earlyfill", appauthor=False) / name


def name_for(*parts: str) -> str:
    """Return a file's name that tells nothing of these."""
    return hashlib.sha256(b"\0".join(map(os.fsencode, parts))).hexdigest()[:32]


def write_whole(path: Path, data: bytes) -> None:
    """Replace the file in one step. This may raise OSError."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=_PARTIAL)  # with mode 600
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
        Path(name).replace(path)
    finally:
        Path(name).unlink(missing_ok=True)


def read_as(kind: type[Model], path: Path, most_bytes: int = -1) -> Model | None:
    """Return None if the file is missing or damaged."""
    with suppress(OSError, ValidationError), path.open("rb") as file:
        return kind.model_validate_json(file.read(most_bytes))
    return None


def newest_first(folder: Path) -> dict[Path, os.stat_result]:
    """List a folder, and delete what a crash has left there in mid-write."""
    found = {}
    for path in folder.glob("*"):
        with suppress(OSError):  # another process may have just deleted it
            about = path.stat()
            if not path.name.startswith(_PARTIAL):
                found[path] = about
            elif time.time() - about.st_mtime > _WRITING_SECONDS:
                path.unlink()
    return dict(sorted(found.items(), key=lambda each: -each[1].st_mtime_ns))
