"""With --remember-chats, each chat's last request has a file. These files hold messages."""

import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, NamedTuple, Self

from pydantic import AwareDatetime, BaseModel, Field
from pydantic_core import from_json, to_json

from ..backends.slot_records import all_records
from ..core import Message, Reasoning, Text
from ..private_files import cache_folder, name_for, newest_first, read_as, write_whole
from ..settings import Settings, without_secrets
from ..wire import WIRES
from ..wire.interface import Envelope, Headers, Json, Thought, WireRequest, thought_in
from .instructions import keys_in
from .prediction import Read
from .shapes import conversation_of

MOST_BYTES, MOST_FILES, KEPT_DAYS = 2**27, 256, 14
LARGEST_BYTES = 2**23
EARLIEST, LATEST = (datetime(year, 1, 1, tzinfo=UTC) for year in (1971, 3000))  # in any zone


class Place(NamedTuple):
    """This tells where a chat is held, and so where it may go on."""

    urls: tuple[str, ...]
    program: str = "serve"
    folder: str = ""

    @classmethod
    def of(cls, settings: Settings, *program_and_folder: str) -> Self:
        return cls(tuple(sorted(map(without_secrets, settings.backend_url))), *program_and_folder)


class SavedReply(BaseModel):
    text: str
    thought: str
    signed: list[str]  # thinking that a service takes back only as this very JSON

    @classmethod
    def of(cls, reply: Message) -> Self:
        signed = [each.item.decode() for each in reply.parts if isinstance(each, Thought)]
        return cls(text=reply.text, thought=thought_in(reply), signed=signed)

    def message(self) -> Message:
        signed: list[Reasoning] = [Thought("", each.encode()) for each in self.signed]
        return Message("assistant", [*(signed or [Reasoning(self.thought)]), Text(self.text)])


class SavedChat(BaseModel):
    version: Literal[1]
    place: Place
    saved_at: AwareDatetime = Field(gt=EARLIEST, lt=LATEST)
    days: float  # for which it is kept
    route: str
    headers: Headers  # only those that name a version of the API
    body: Json
    reply: SavedReply | None  # unless it was broken off, or called a tool
    had_caller: bool

    @property
    def answer(self) -> Message | None:
        return self.reply.message() if self.reply else None

    def request(self, read: Read, keys: Headers = ()) -> WireRequest:
        """This raises EarlyfillError or LookupError if the file has been tampered with."""
        wire = {each.path: each for each in WIRES}[self.route]
        return read(wire, self.body, Envelope(self.headers + keys), len(to_json(self.body)))


def chat_name(request: WireRequest, place: Place) -> str:
    return name_for(*place.urls, place.program, place.folder, conversation_of(request).hex())


def write_chat(
    request: WireRequest, reply: Message | None, place: Place, settings: Settings
) -> bool:
    """Tell whether the file has the very prompt, since a key is cut out. This may raise OSError."""
    wire, path = request.wire, chat_folder() / f"{chat_name(request, place)}.json"
    if not wire.is_safe_early(request.body):  # then a tool may hold a credential
        return False
    fields = {name: request.body[name] for name in request.body if name in wire.prompt_fields}
    fields |= {"stream": request.is_streamed}
    chat = SavedChat(
        version=1,
        place=place,
        saved_at=datetime.now(UTC),
        days=min(KEPT_DAYS, settings.retention_days or KEPT_DAYS),
        route=wire.path,
        headers=tuple(each for each in request.envelope.keyed if each[0] in wire.version_headers),
        body=wire.with_turns(fields, wire.turns(request.body)),
        reply=SavedReply.of(reply) if reply and not reply.calls_tool else None,
        had_caller=bool(request.key.caller),
    )
    data = whole = chat.model_dump_json().encode()
    ours = (each.get_secret_value() for each in (settings.api_key, settings.backend_key) if each)
    for key in keys_in(request, *ours):
        data = data.replace(to_json(key)[1:-1], b"[key]")
    if len(data) > LARGEST_BYTES:
        delete_chat(path.stem)
        return False
    write_whole(path, data)
    return data == whole


def read_chats(place: Place, most: int = MOST_FILES) -> list[SavedChat]:
    """Return the newest first."""
    chats: list[SavedChat] = []
    for path in newest_first(chat_folder()):
        if len(chats) < most and (chat := read_chat(path)) and chat.place == place:
            chats.append(chat)
    return chats


def read_chat(path: Path) -> SavedChat | None:
    return read_as(SavedChat, path, LARGEST_BYTES)


def delete_chat(name: str) -> None:
    (chat_folder() / f"{name}.json").unlink(missing_ok=True)
    prune_chats()


def prune_chats() -> None:
    """Delete those that are past a limit, and void their slot files. This may raise OSError."""
    room, kept = MOST_BYTES, set[str]()
    for path, about in newest_first(chat_folder()).items():
        room -= about.st_size
        if room >= 0 and len(kept) < MOST_FILES and time.time() - about.st_mtime < _seconds(path):
            kept.add(path.stem)
        else:
            path.unlink(missing_ok=True)
    for record in all_records("chat"):
        if record.name and record.name not in kept:
            record.void()


def chat_folder() -> Path:
    return cache_folder("chats")


def _seconds(path: Path) -> float:
    """Return how long a file is kept. That stands near its start, so the rest isn't read."""
    with suppress(OSError, ValueError, LookupError, TypeError), path.open("rb") as file:
        return (
            min(KEPT_DAYS, float(from_json(file.read(2**14), allow_partial=True)["days"])) * 86_400
        )
    return 0
