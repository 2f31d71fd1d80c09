"""An adapter owns all that earlyfill knows about one API's bodies and answers.

It never rebuilds an engine's answer. It reads the bytes to learn from them, and the client gets
those same bytes.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterable, Collection
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, ClassVar, NamedTuple, TypeAlias

from pydantic_core import to_json

from ..core import Message, Reasoning, Request, Text, Tool, Usage, User
from ..errors import EarlyfillError
from .events import event_data, whole

Json: TypeAlias = dict[str, Any]
Headers: TypeAlias = tuple[tuple[str, str], ...]

MOST_TURNS, MOST_FIELDS = 10_000, 256  # which keeps reading a body to a fraction of a second
LONGEST_WARM_UP = 16  # tokens of output; OpenAI's Responses refuses a lower limit


class RequestKey(NamedTuple):
    """A key has digests of all that a request means, except the text of its last message."""

    scope: bytes  # of the API, the query, and the headers that may matter
    caller: bytes  # empty if the body doesn't say who is asking
    fields: tuple[tuple[str, bytes], ...] = ()  # by name, without the turns
    turns: tuple[bytes, ...] = ()

    @property
    def owner(self) -> bytes:
        """Return what requests must have in common to share a text box."""
        return self.scope + self.caller


class Envelope(NamedTuple):
    """An envelope has what passes on to the engine besides the body. Names are in lower case."""

    keyed: Headers = ()  # these may change the reply, or say whose it is
    about_client: Headers = ()  # such as its version
    about_request: Headers = ()  # ids and tracing, which an early request mustn't repeat
    query: str = ""

    def headers(self, is_early: bool) -> Headers:
        return self.keyed + self.about_client + (() if is_early else self.about_request)


@dataclass(frozen=True)
class Thought(Reasoning):
    """A service signs or encrypts some thinking, and takes it back only as the very `item`."""

    item: bytes  # JSON


@dataclass(frozen=True, kw_only=True)
class WireRequest(Request):
    """This request was read from an application's body. Its messages may have newer text."""

    key: RequestKey = field(repr=False)
    wire: "Wire" = field(compare=False, repr=False)
    body: Json = field(compare=False, repr=False)
    envelope: Envelope = field(compare=False, repr=False)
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

    id = ""  # if a later request can name this answer in place of a history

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
    headers: Headers = ()
    reader: AnswerReader | None = None  # the same for each piece
    ends_first_text: bool = False  # a held draft's first text is in the pieces before this one


class Wire(ABC):
    """An adapter has no state. A turn is one item of a body's history."""

    path: ClassVar[str]
    hints_path: ClassVar[str]
    form_fields: ClassVar[Collection[str]]  # these choose the answer's form, such as a stream
    known_fields: ClassVar[Collection[str]]  # a metric may name these; others are a client's text
    prompt_fields: ClassVar[Collection[str]]  # these shape the prompt, or say how to load the model
    personal_fields: ClassVar[Collection[str]] = ()  # these name a person or a chat
    version_headers: ClassVar[Collection[str]] = ()  # these name nobody, and may be needed
    key_header: ClassVar[str] = ""  # if its clients put a key elsewhere than in `Authorization`
    takes_backend_options: ClassVar[bool] = False
    may_be_stored: ClassVar[bool] = False  # by a service's default, unless `store` is false
    warms_last_text: ClassVar[bool] = True  # a service can cache the start of a message

    @abstractmethod
    def caller(self, body: Json) -> Json:
        """Return the fields that say who is asking, the most telling first."""

    def without_caller(self, body: Json) -> Json:
        return {name: value for name, value in body.items() if name not in self.personal_fields}

    @abstractmethod
    def turns(self, body: Json) -> list[Json]:
        """Return the history and the new message, or nothing if they are malformed."""

    @abstractmethod
    def with_turns(self, body: Json, turns: list[Json]) -> Json: ...

    def role_of(self, turn: Json) -> str:
        """Return `tool` for a tool's result, and `assistant` for all that the model has written."""
        return str(turn.get("role"))

    @abstractmethod
    def text_of(self, turn: Json) -> str: ...

    def context_of(self, turn: Json) -> list[str]:
        """Return what an agent has put before the user's text in a turn. It is not in that text."""
        return []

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
    def next_turns(self, reply: Message, earlier: list[Json], asked: Json) -> list[Json]:
        """Return the reply's turns, spelt like the `earlier` reply's, and an empty one after."""

    def is_streamed(self, body: Json) -> bool:
        return bool(body.get("stream"))

    @abstractmethod
    def is_safe_early(self, body: Json) -> bool:
        """Tell whether a service would neither act on this request nor be told to store it."""

    def may_draft(self, body: Json) -> bool:
        """Tell whether a draft, which no service stores, could stand for this request's reply."""
        return True

    def may_warm(self, body: Json) -> bool:
        """Tell whether a hosted service would cache a warm-up for this request."""
        return True

    @abstractmethod
    def warm_up(self, body: Json, is_hosted: bool) -> Json:
        """Return the least request that makes an engine cache this prompt, and report its usage."""

    def events(self, body: Json, kind: str, chunks: AsyncIterable[bytes]) -> AsyncGenerator[Any]:
        """Yield the data of each event in the answer to this body, whose content type is `kind`."""
        is_stream = "event-stream" in kind or (self.is_streamed(body) and "json" not in kind)
        return event_data(chunks) if is_stream else whole(chunks)

    @abstractmethod
    def reader(self) -> AnswerReader: ...

    @abstractmethod
    def error(self, status: int, code: str, message: str) -> Json:
        """Return the body of an error of earlyfill's own, in this API's shape."""

    @abstractmethod
    def error_event(self, error: Json) -> bytes:
        """Return the bytes that end a stream with that error, even in the middle of an event."""

    def owner_key(self, body: Json, envelope: Envelope) -> RequestKey:
        """Return a key that has only its owner, and so takes no time for a long history."""
        caller = _digest(named) if (named := self.caller(body)) else b""
        return RequestKey(
            _digest([self.path, envelope.query, sorted(envelope.keyed, key=itemgetter(0))]), caller
        )

    def frame(self, body: Json) -> Json:
        """Return the body without the text being typed. It stays equal from key to key."""
        turns = self.turns(body)
        return self.with_turns(body, [*turns[:-1], *map(self.without_text, turns[-1:])])

    def read(
        self, body: Json, envelope: Envelope, size: int, with_form: bool = True
    ) -> WireRequest:
        """Read any body within the limits. An engine is its own judge of whether it is valid."""
        turns = self.turns(body)
        if len(turns) > MOST_TURNS or len(body) > MOST_FIELDS:
            limits = f"{MOST_TURNS:,} messages, and {MOST_FIELDS} fields"
            raise EarlyfillError("too_long", f"Send at most {limits}.")
        bare = self.with_turns(body, [])
        names = sorted(bare.keys() - (() if with_form else self.form_fields))
        plain = ((name, self.plain_field(name, bare[name])) for name in names)
        fields = tuple((name, _digest(value)) for name, value in plain if value is not None)
        framed = self.turns(self.frame(body))
        digests = tuple(_digest(self.plain_turn(each)) for each in framed)
        roles: list[Any] = list(map(self.role_of, turns))
        messages = tuple(map(Message, roles, map(self.text_of, turns)))
        return WireRequest(
            messages or (Message("user", ""),),
            tools=(Tool(""),) * bool(body.get("tools")),
            user=next((User(str(each)) for each in self.caller(body).values()), None),
            key=self.owner_key(body, envelope)._replace(fields=fields, turns=digests),
            wire=self,
            body=body,
            envelope=envelope,
            size=size,
        )


def thought_in(reply: Message) -> str:
    return "".join(each.text for each in reply.parts if isinstance(each, Reasoning))


def _digest(value: Any) -> bytes:
    return hashlib.sha256(to_json(value)).digest()
