"""Each command has one file for each folder and engine, with the prefix of its last launch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import AwareDatetime, BaseModel, Field

from ..backends.interface import LastSession
from ..private_files import cache_folder, name_for, newest_first, read_as, write_whole
from ..proxy.chat_files import EARLIEST, LATEST, Place
from ..settings import Settings
from ..text import well_formed
from ..wire.interface import Headers, Json
from .commands import model_in, prefix_path, program_of, words_of
from .keys import KeySource
from .variables import address_of

MOST_BYTES, MOST_FILES = 2**20, 64
# These say how to reach the engine as this launch did, and hold no secret.
_KEPT_SETTINGS = {"backend", "backend_key_header", "backend_slots", "mode", "slot_files_size"}
_KEPT_OPTIONS = ("options", "keep_alive", "think", "chat_template_kwargs")


class SavedPrefix(BaseModel):
    version: Literal[1, 2]
    program: str  # without its arguments, which may hold a message or a key
    folder: str
    engine: str = ""  # its kind and host, since version 2
    saved_at: AwareDatetime = Field(gt=EARLIEST, lt=LATEST)
    route: str
    headers: Headers  # only those that name a version of the API
    body: Json
    is_streamed: bool
    keys: list[KeySource]
    waits_for_title: bool | None = None  # whether it sends its message only after the title
    last_session: LastSession | None = None
    was_resumed: bool = False  # its last launch went on with an earlier session
    settings: dict[str, Any] = {}  # for `earlyfill warm`
    had_backend_key: bool = False


class Found(NamedTuple):
    prefix: SavedPrefix
    path: Path


class PrefixFile:
    def __init__(
        self, command: Sequence[str], folder: Path, settings: Settings, model: str = ""
    ) -> None:
        """The model is the one that earlyfill has set the program up with, if it has."""
        addresses = sorted(map(address_of, settings.backend_url))
        self.command, self.program = command, well_formed(program_of(command))
        self.folder = well_formed(str(folder))
        self.engine = " ".join([settings.backend, *(each.split("/")[2] for each in addresses)])
        self.place = Place.of(settings, self.program, self.folder)
        self.has_backend_key = bool(settings.backend_key)
        options = settings.backend_options
        self.settings = settings.model_dump(mode="json", include=_KEPT_SETTINGS) | {
            "backend_url": list(self.place.urls),
            "backend_options": {name: options[name] for name in _KEPT_OPTIONS if name in options},
        }
        self.path, self._model = (
            prefix_path(command, folder, settings, model),
            model or model_in(command),
        )
        self._version_1 = prefix_folder() / f"{name_for(str(folder), *words_of(command))}.json"

    def load(self) -> Found | None:
        """Return this command's prefix, or else the nearest that its program has on this engine."""
        if saved := read_prefix(self.path):
            return Found(saved, self.path)
        if saved := read_prefix(self._version_1):  # it doesn't say which engine its keys were for
            return Found(saved.model_copy(update={"keys": [], "folder": self.folder}), self.path)
        model = self._model  # a guess must not load another one
        kin = [each for each in self._kin() if not model or model.endswith(_model_of(each))]
        return max(kin, key=lambda each: each.prefix.folder == self.folder, default=None)

    def last_session(self) -> LastSession | None:
        """Return the program's latest in this folder, whatever its arguments were."""
        here = (each.prefix for each in self._kin() if each.prefix.folder == self.folder)
        sessions = filter(None, (each.last_session for each in here))
        return max(sessions, key=lambda each: each.ended_at, default=None)

    def save(self, found: Found) -> None:
        """Replace the file in one step, and delete the oldest ones. This may raise OSError."""
        if len(data := found.prefix.model_dump_json().encode()) > MOST_BYTES:
            found.path.unlink(missing_ok=True)
            raise OSError(0, f"it is over {MOST_BYTES:,} bytes")
        write_whole(found.path, data)
        self._version_1.unlink(missing_ok=True)
        for path in prefix_paths()[MOST_FILES:]:
            path.unlink(missing_ok=True)

    def _kin(self) -> list[Found]:
        def is_kin(each: Found) -> bool:
            urls = each.prefix.settings.get("backend_url", self.settings["backend_url"])
            theirs = each.prefix.program, each.prefix.engine, urls
            return theirs == (self.program, self.engine, self.settings["backend_url"])

        return list(filter(is_kin, all_prefixes()))


def _model_of(found: Found) -> str:
    return str(found.prefix.body.get("model"))


def prefix_folder() -> Path:
    return cache_folder("prefixes")


def prefix_paths() -> list[Path]:
    """Return the newest first."""
    return list(newest_first(prefix_folder()))


def all_prefixes() -> list[Found]:
    return [Found(saved, path) for path in prefix_paths() if (saved := read_prefix(path))]


def read_prefix(path: Path) -> SavedPrefix | None:
    return read_as(SavedPrefix, path, MOST_BYTES)
