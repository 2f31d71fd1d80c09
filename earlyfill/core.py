"""This module has requests and the events of a reply, as frozen data.

JSON is held as text, so that nothing in a request can change once it is a draft's key.
"""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, Literal, Self, TypeAlias, get_args

from pydantic import Field

Mode: TypeAlias = Literal["off", "prefill", "draft"]
MODES: tuple[Mode, ...] = get_args(Mode)  # from the least speculation to the most

STALE_SECONDS = 60  # nothing that was made early is used after this, as its lookups may be old
DRAFT_START_CHARS = 320  # the most of a draft's reply, and of its reasoning, that is sent ahead

Role: TypeAlias = Literal["system", "user", "assistant", "tool"]

Temperature: TypeAlias = Annotated[float, Field(ge=0, le=100)]
TopP: TypeAlias = Annotated[float, Field(gt=0, le=1)]

Adoption: TypeAlias = Literal["whole", "part", "none"]
FinishReason: TypeAlias = Literal["stop", "length", "tool_calls", "cancelled"]


@dataclass(frozen=True)
class Text:
    """This holds a piece of a reply or of a message, in `text`."""

    text: str


@dataclass(frozen=True)
class Reasoning:
    """This holds a piece of a model's thinking, in `text`. It is shown apart from the reply."""

    text: str


@dataclass(frozen=True)
class ToolCall:
    """A model asks for a tool to be called. earlyfill never runs one.

    Attributes:
        id: What the message with the result will give as its `tool_call_id`.
        name: The tool's name.
        arguments: A JSON object, as text.
    """

    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class Image:
    url: str  # may be a data: URL


Part: TypeAlias = Text | Reasoning | ToolCall | Image


@dataclass(frozen=True, init=False)
class Message:
    """A message is one party's part of a conversation.

    Attributes:
        role: `system`, `user`, `assistant` or `tool`.
        parts: Its text, thinking, tool calls and images. A string may be given for one `Text`.
        tool_call_id: In a tool's message, the call that it answers.
    """

    role: Role
    parts: tuple[Part, ...]
    tool_call_id: str | None

    def __init__(
        self, role: Role, parts: str | Iterable[Part], tool_call_id: str | None = None
    ) -> None:
        parts = (Text(parts),) if isinstance(parts, str) else tuple(parts)
        vars(self).update(role=role, parts=parts, tool_call_id=tool_call_id)

    @cached_property
    def text(self) -> str:
        """Return the text parts, joined."""
        return "".join(part.text for part in self.parts if isinstance(part, Text))

    @property
    def calls_tool(self) -> bool:
        """Tell whether any of its parts is a tool call."""
        return any(isinstance(part, ToolCall) for part in self.parts)

    def with_text(self, text: str) -> "Message":
        """Return the same message with other text, which goes after any other parts."""
        others = [part for part in self.parts if not isinstance(part, Text)]
        return Message(self.role, [*others, Text(text)], self.tool_call_id)


Messages: TypeAlias = tuple[Message, ...]


@dataclass(frozen=True)
class User:
    """A user is someone who has signed in.

    Attributes:
        id: Names the user within their tenant. Their conversations belong to it.
        tenant: Their organisation. Spare capacity is shared evenly between tenants.
        system: Their system prompt, instead of the server's.
        expires: A Unix time, after which their messages are refused.
    """

    id: str
    tenant: str | None = None
    system: str | None = None
    expires: float | None = None


@dataclass(frozen=True)
class Sampling:
    """None leaves a choice to the model."""

    max_tokens: int | None = None
    temperature: Temperature | None = None
    top_p: TopP | None = None
    seed: int | None = None
    stop: tuple[str, ...] = ()


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: str = '{"type": "object"}'  # a JSON schema


@dataclass(frozen=True)
class Request:
    """A request holds all that decides a reply. A draft is used only for an equal request.

    Attributes:
        messages: The system prompt if there is one, the earlier turns, and the new message.
        sampling: `max_tokens`, `temperature`, `top_p`, `seed` and `stop`.
        tools: The tools that the model may call, each with a name, a description and a schema.
        response_format: A JSON schema that the reply must follow, as text.
        reply_prefix: The reply starts with this. A backend writes only what follows it.
        user: Who is asking, or None without authentication.
        conversation: The conversation's public id, as hooks and logs have it.
        state: Whatever was given to `Speculator.box`. It plays no part in comparing requests.
        model: One of a remote engine's models, if the server has named none and the client has.
    """

    messages: Messages
    sampling: Sampling = Sampling()
    tools: tuple[Tool, ...] = ()
    response_format: str | None = None
    reply_prefix: str = ""
    user: User | None = None
    conversation: str | None = None
    state: Any = field(default=None, compare=False, repr=False)
    model: str = ""
    _wait_for_submit: Callable[[], Awaitable[None]] | None = field(
        default=None, compare=False, repr=False
    )

    @classmethod
    def asking(cls, text: str, system: str | None = None, **fields: Any) -> "Request":
        """Make a first message of this `text`, any `system` prompt, and other `fields`."""
        start = () if system is None else (Message("system", system),)
        return cls((*start, Message("user", text)), **fields)

    async def submitted(self) -> None:
        """Wait until the user has sent this very request. Call it before any side effect.

        Raises asyncio.CancelledError if it is never sent. For a request that you built yourself,
        as in a test, it returns at once.
        """
        if self._wait_for_submit:
            await self._wait_for_submit()

    @property
    def last_text(self) -> str:
        """Return the text of the last message, which is the one being typed."""
        return self.messages[-1].text

    @property
    def is_plain_text(self) -> bool:
        """Tell whether it does without tools, images and a response format."""
        parts = (part for message in self.messages for part in message.parts)
        uses_tools = self.tools or any(message.role == "tool" for message in self.messages)
        only_text = all(isinstance(part, Text) for part in parts)
        return only_text and not uses_tools and self.response_format is None

    @property
    def estimated_tokens(self) -> float:
        """Guess the prompt's length, for a backend that has no tokenizer."""
        return sum(len(message.text.encode()) / 3.5 + 5 for message in self.messages)

    def with_last_text(self, text: str) -> Self:
        """Return the same request, with `text` as the text of its last message."""
        request = object.__new__(type(self))  # at every key, and far quicker than `replace`
        messages = (*self.messages[:-1], self.messages[-1].with_text(text))
        vars(request).update(vars(self), messages=messages)
        return request


@dataclass(frozen=True)
class Progress:
    """This tells how far the work on an unsent message has got."""

    prefilled_tokens: int = 0
    prefilled_chars: int | None = None
    rolled_back_tokens: int = 0
    drafted_tokens: int = 0


@dataclass(frozen=True)
class Usage:
    """This tells what a reply cost. None stands for a figure that wasn't measured.

    A function backend may give the three figures below. earlyfill fills in the others, which
    docs/protocol.md explains.

    Attributes:
        prompt_tokens: The whole prompt, with the system prompt and the history.
        reused_tokens: The prompt tokens that came from a cache.
        output_tokens: The tokens of the reply and of its thinking.
    """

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


@dataclass(frozen=True)
class Finish:
    """This is a reply's last event.

    Attributes:
        reason: Why it ended: `stop`, `length` or `tool_calls`. earlyfill also uses `cancelled`.
        usage: What it cost.
    """

    reason: FinishReason = "stop"
    usage: Usage = Usage()


@dataclass(frozen=True)
class Verbatim:
    """This piece of a reply passes unread: it is an agent's own event, or an engine's bytes."""

    value: Any


Piece: TypeAlias = Text | Reasoning | ToolCall | Verbatim
Event: TypeAlias = Piece | Finish
