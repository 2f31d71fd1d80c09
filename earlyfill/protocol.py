"""These are the messages of WebSocket protocol version 1, and their validation."""

from typing import Annotated, Any, Literal, TypeAlias, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator
from pydantic_core import from_json

from .core import DRAFT_START_CHARS, Sampling, Temperature, TopP
from .core import MODES as MODES
from .core import Adoption as Adoption
from .core import Mode as Mode
from .errors import EarlyfillError
from .text import parse_json

VERSION = 1
DRAFT_SLOTS = 4

Reason: TypeAlias = Literal["stop", "length", "cancelled"]
TurnId: TypeAlias = Annotated[str, Field(min_length=1, max_length=128)]
StopString: TypeAlias = Annotated[str, Field(min_length=1, max_length=256)]


class _Message(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)


class Options(_Message):
    """These tell how a connection's replies are sampled. None leaves a choice to the server.

    Attributes:
        max_tokens: The longest reply. The server lowers it to its own limit.
        temperature: From 0, which is greedy, to 100.
        top_p: Only the likeliest tokens, with this much probability together, may be picked.
        seed: Makes sampling repeatable.
        stop: A string, or up to 16, before the first of which the reply ends.

    Raises:
        pydantic.ValidationError: A value is out of its range.
    """

    max_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Temperature | None = None
    top_p: TopP | None = None
    seed: int | None = None
    stop: Annotated[list[StopString], Field(max_length=16)] | None = None

    @field_validator("stop", mode="before", json_schema_input_type=str | list[str] | None)
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    def as_sampling(self) -> Sampling:
        stop = tuple(self.stop or ())
        return Sampling(self.max_tokens, self.temperature, self.top_p, self.seed, stop)


class Trial(_Message):
    """A trial is a new conversation for a measurement. The server needs --allow-trials.

    Attributes:
        history: The earlier messages and their replies, in turn.
        cold: Whether the engine begins with nothing cached, instead of with that history.

    Raises:
        pydantic.ValidationError: The last message of the history has no reply.
    """

    history: Annotated[list[str], Field(max_length=2000)] = []
    cold: bool = False

    @field_validator("history")
    @classmethod
    def _whole_turns(cls, texts: list[str]) -> list[str]:
        if len(texts) % 2:
            raise ValueError("each message needs its reply")
        return texts


class Hello(_Message):
    type: Literal["hello"] = "hello"
    protocol: int
    session: str | None = None
    token: str | None = None
    mode: Mode | None = None
    options: Options | None = None
    drafts: bool | None = None
    model: Annotated[str, Field(max_length=256)] | None = None
    trial: Trial | None = None
    if_free: bool | None = None


class Input(_Message):
    type: Literal["input"] = "input"
    text: str
    keep: Annotated[int, Field(ge=0)] | None = None
    replaces: TurnId | None = None
    reply_prefix: str | None = None


class Submit(_Message):
    type: Literal["submit"] = "submit"
    id: TurnId
    text: str
    replaces: TurnId | None = None
    reply_prefix: str | None = None
    shown: Annotated[str, Field(max_length=DRAFT_START_CHARS)] | None = None


class Cancel(_Message):
    type: Literal["cancel"] = "cancel"
    id: TurnId
    discard: bool | None = None


class Delete(_Message):
    type: Literal["delete"] = "delete"


class List(_Message):
    type: Literal["list"] = "list"
    id: TurnId


class Limits(_Message):
    message_chars: int
    context_tokens: int


class Turn(_Message):
    id: str
    text: str
    reply: str
    reason: Reason
    reasoning: str | None = Field(None, exclude_if=lambda reasoning: reasoning is None)


class Running(_Message):
    id: str
    text: str
    replaces: str | None = Field(None, exclude_if=lambda id: id is None)


class Ready(_Message):
    type: Literal["ready"] = "ready"
    protocol: int = VERSION
    session: str
    mode: Mode
    model: str
    limits: Limits
    history: list[Turn]
    running: Running | None = Field(None, exclude_if=lambda running: running is None)
    user: str | None = Field(None, exclude_if=lambda user: user is None)
    can_list: bool = False
    drafts: bool | None = Field(None, exclude_if=lambda drafts: drafts is None)
    trials: bool | None = Field(None, exclude_if=lambda trials: trials is None)


class Listed(_Message):
    session: str
    title: str
    updated: float | None


class Conversations(_Message):
    type: Literal["conversations"] = "conversations"
    id: str
    conversations: list[Listed]


class Status(_Message):
    type: Literal["status"] = "status"
    prefilled_tokens: int = 0
    prefilled_chars: int | None = None
    rolled_back_tokens: int = 0
    drafted_tokens: int = 0
    debounce_ms: int = 0


class Draft(_Message):
    """This replaces what a slot holds. With no reply and no reasoning, it empties the slot."""

    type: Literal["draft"] = "draft"
    slot: int
    keep: int
    text: str = ""
    after: str = ""
    replaces: str | None = None
    reply_prefix: str = ""
    reasoning: str = ""
    reply: str = ""


class Delta(_Message):
    type: Literal["delta"] = "delta"
    id: str
    text: str


class Reasoning(_Message):
    type: Literal["reasoning"] = "reasoning"
    id: str
    text: str


class Stats(_Message):
    """This tells what a turn cost. None stands for a figure that wasn't measured."""

    prompt_tokens: int | None = None
    reused_tokens: int | None = None
    drafted_tokens: int | None = None
    adoption: Adoption | None = None
    output_tokens: int | None = None
    speculative_tokens: int | None = None
    wasted_tokens: int | None = None
    queue_ms: float | None = None
    prefill_ms: float | None = None
    first_token_ms: float | None = None
    dropped_turns: int = 0


class Done(_Message):
    type: Literal["done"] = "done"
    id: str
    text: str
    reason: Reason
    stats: Stats


class Error(_Message):
    type: Literal["error"] = "error"
    code: str
    message: str
    id: str | None = Field(None, exclude_if=lambda id: id is None)

    @classmethod
    def of(cls, error: EarlyfillError, id: str | None = None) -> "Error":
        return cls(code=error.code, message=error.message, id=id or error.id)


ClientMessage: TypeAlias = Hello | Input | Submit | Cancel | Delete | List
ServerMessage: TypeAlias = Ready | Status | Draft | Delta | Reasoning | Done | Conversations | Error

CLOSING_ERRORS = ("unauthorized", "unsupported_protocol", "superseded")


def _by_type(union: Any) -> dict[str, Any]:
    return {kind.model_fields["type"].default: kind for kind in get_args(union)}


_CLIENT_TYPES: dict[str, type[ClientMessage]] = _by_type(ClientMessage)
_SERVER_TYPES: dict[str, type[ServerMessage]] = _by_type(ServerMessage)


def parse_client_message(frame: str) -> ClientMessage:
    fields = parse_json(frame.encode(errors="surrogatepass"))
    name = fields.get("type") if isinstance(fields, dict) else None
    if not isinstance(name, str) or name not in _CLIENT_TYPES:
        types = ", ".join(_CLIENT_TYPES)
        raise EarlyfillError("bad_message", f"Send a JSON object whose type is one of: {types}.")
    # Another version's hello may have other fields, so look at its number first.
    if name == "hello" and type(fields.get("protocol")) is int and fields["protocol"] != VERSION:
        raise EarlyfillError("unsupported_protocol", f"This server speaks protocol {VERSION}.")
    try:
        return _CLIENT_TYPES[name].model_validate(fields)
    except ValidationError as invalid:
        problems = {".".join(map(str, each["loc"])): each["msg"] for each in invalid.errors()}
        field, problem = next(iter(problems.items()))
        id = fields["id"] if name == "submit" and "id" not in problems else None
        raise EarlyfillError("bad_message", f"Correct {field} in {name}. {problem}.", id) from None


def parse_server_message(frame: str | bytes) -> ServerMessage | None:
    """Return None for a type that a later server added."""
    fields = from_json(frame)
    kind = _SERVER_TYPES.get(fields["type"])
    return kind.model_validate(fields) if kind else None
