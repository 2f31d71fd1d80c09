"""An adapter owns all that earlyfill knows about one API's bodies and answers.

It never rebuilds an engine's answer. It reads the bytes to learn from them, and the client gets
those same bytes.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterable, Collection
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, TypeAlias

from pydantic_core import to_json

from ..core import Message, Reasoning, Request, Text, Tool, Usage, User
from ..errors import EarlyfillError

Json: TypeAlias = dict[str, Any]

MOST_TURNS, MOST_FIELDS = 10_000, 256  # which keeps reading a body to a fraction of a second


class RequestKey(NamedTuple):
    """A key has digests of all that a request means, except the text of its last message."""

    caller: bytes  # empty if the request doesn't say who is asking
    fields: tuple[tuple[str, bytes], ...]  # by name, without the turns
    turns: tuple[bytes, ...]


@dataclass(frozen=True, kw_only=True)
class WireRequest(Request):
    """This request was read from an application's body. Its messages may have newer text."""

    key: RequestKey = field(repr=False)
    wire: "Wire" = field(compare=False, repr=False)
    body: Json = field(compare=False, repr=False)
    size: int = field(compare=False, repr=False)  # the body's bytes of memory

    @property
    def is_streamed(self) -> bool:
        return self.wire.is_streamed(self.body)

    def current_body(self) -> Json:
        """Return the body with the messages' text, and only as many turns as there are messages."""
        texts = (message.text for message in self.messages)
        turns = map(self.wire.with_text, self.wire.turns(self.body), texts)
        return self.wire.with_turns(self.body, list(turns))


class AnswerReader(ABC):
    """A reader learns what one answer says, from its events or from the whole of it."""

    @abstractmethod
    def push(self, data: str | bytes) -> list[Text | Reasoning]:
        """Read an event's data, and return its output. An empty piece stands for other output.

        Raises:
            ReportedError: The event tells of an error.
            ValueError, AttributeError, LookupError, TypeError: It has an unknown shape.
        """

    @property
    @abstractmethod
    def reply(self) -> Message | None:
        """Return what the model said, or None unless the answer has come to a proper end."""

    @property
    @abstractmethod
    def usage(self) -> Usage: ...


class ReportedError(Exception):
    """Once an engine streams, it can report an error only as an event. This holds its JSON."""


class AnswerPiece(NamedTuple):
    """A piece has some of an answer's bytes, with that answer's status and headers."""

    data: bytes
    status: int = 200
    headers: tuple[tuple[str, str], ...] = ()
    reader: AnswerReader | None = None  # the same for each piece
    ends_first_text: bool = False  # a held draft's first text is in the pieces before this one


class Wire(ABC):
    """An adapter has no state. A turn is one item of a body's history."""

    path: ClassVar[str]
    hints_path: ClassVar[str]
    form_fields: ClassVar[Collection[str]]  # these choose the answer's form, such as a stream
    known_fields: ClassVar[Collection[str]]  # a metric may name these; others are a client's text

    @abstractmethod
    def caller(self, body: Json) -> Json:
        """Return the fields that say who is asking, the most telling first."""

    @abstractmethod
    def without_caller(self, body: Json) -> Json:
        """Return the body without any field that names a person or a chat."""

    @abstractmethod
    def turns(self, body: Json) -> list[Json]:
        """Return the history and the new message, or nothing if they are malformed."""

    @abstractmethod
    def with_turns(self, body: Json, turns: list[Json]) -> Json: ...

    @abstractmethod
    def text_of(self, turn: Json) -> str: ...

    @abstractmethod
    def with_text(self, turn: Json, text: str) -> Json:
        """Return the turn with other text, spelt in the same way."""

    @abstractmethod
    def without_text(self, turn: Json) -> Json:
        """Return the turn with no text, if `with_text` can restore it, and else as it is."""

    @abstractmethod
    def blank_turn(self) -> Json:
        """Return a user's turn that has no text yet."""

    @abstractmethod
    def plain_turn(self, turn: Json) -> Json:
        """Return one spelling for all turns that mean the same."""

    def plain_field(self, name: str, value: Any) -> Any:
        """Do likewise for a field. The order of keys counts in one, since a template prints it."""
        return int(value) if isinstance(value, float) and value.is_integer() else value

    @abstractmethod
    def next_turns(self, reply: Message, last_reply: Json | None, asked: Json) -> list[Json]:
        """Return a turn for the reply and an empty one for the user, spelt like those before."""

    def is_streamed(self, body: Json) -> bool:
        return bool(body.get("stream"))

    @abstractmethod
    def is_safe_early(self, body: Json) -> bool:
        """Tell whether a service would neither act on this request nor be told to store it."""

    @abstractmethod
    def warm_up(self, body: Json, is_hosted: bool) -> Json:
        """Return the least request that makes an engine cache this prompt, and report its usage."""

    @abstractmethod
    def events(self, body: Json, kind: str, chunks: AsyncIterable[bytes]) -> AsyncGenerator[Any]:
        """Yield the data of each event in the answer to this body, whose content type is `kind`."""

    @abstractmethod
    def reader(self) -> AnswerReader: ...

    @abstractmethod
    def error(self, status: int, code: str, message: str) -> Json:
        """Return the body of an error of earlyfill's own, in this API's shape."""

    @abstractmethod
    def error_event(self, error: Json) -> bytes:
        """Return the bytes that end a stream with that error, even in the middle of an event."""

    def caller_key(self, body: Json) -> bytes:
        return _digest(caller) if (caller := self.caller(body)) else b""

    def frame(self, body: Json) -> Json:
        """Return the body without the text being typed. It stays equal from key to key."""
        turns = self.turns(body)
        return self.with_turns(body, [*turns[:-1], *map(self.without_text, turns[-1:])])

    def read(self, body: Json, size: int, with_form: bool = True) -> WireRequest:
        """Read any body within the limits. An engine is its own judge of whether it is valid."""
        turns = self.turns(body)
        if len(turns) > MOST_TURNS or len(body) > MOST_FIELDS:
            limits = f"{MOST_TURNS:,} messages, and {MOST_FIELDS} fields"
            raise EarlyfillError("too_long", f"Send at most {limits}.")
        names = sorted(body.keys() - (() if with_form else self.form_fields))
        bare = self.with_turns(body, [])
        plain = ((name, self.plain_field(name, bare[name])) for name in names)
        fields = tuple((name, _digest(value)) for name, value in plain if value is not None)
        framed = self.turns(self.frame(body))
        digests = tuple(_digest(self.plain_turn(each)) for each in framed)
        roles: list[Any] = [str(each.get("role")) for each in turns]
        messages = tuple(map(Message, roles, map(self.text_of, turns)))
        return WireRequest(
            messages or (Message("user", ""),),
            tools=(Tool(""),) * bool(body.get("tools")),
            user=next((User(str(each)) for each in self.caller(body).values()), None),
            key=RequestKey(self.caller_key(body), fields, digests),
            wire=self,
            body=body,
            size=size,
        )


def _digest(value: Any) -> bytes:
    return hashlib.sha256(to_json(value)).digest()
