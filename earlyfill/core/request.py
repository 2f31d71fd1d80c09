"""Everything that decides a reply. JSON is held as text, so that nothing in it can change."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, TypeAlias

from pydantic import Field

from .messages import Message, Messages, Text

Temperature: TypeAlias = Annotated[float, Field(ge=0, le=100)]
TopP: TypeAlias = Annotated[float, Field(gt=0, le=1)]


@dataclass(frozen=True)
class User:
    id: str
    tenant: str | None = None
    system: str | None = None
    """This user's system prompt, instead of the server's."""
    expires: float | None = None
    """A Unix time, after which their messages are refused."""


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
    """What a backend is asked. A draft is used only for a request equal to its own."""

    messages: Messages
    sampling: Sampling = Sampling()
    tools: tuple[Tool, ...] = ()
    response_format: str | None = None
    """A JSON schema that the reply must follow."""
    reply_prefix: str = ""
    """The reply starts with this. A backend writes only what follows it."""
    user: User | None = None
    """None without authentication."""
    conversation: str | None = None
    """The conversation's public id, as hooks and logs have it."""
    _wait_for_submit: Callable[[], Awaitable[None]] | None = field(
        default=None, compare=False, repr=False
    )

    @classmethod
    def asking(cls, text: str, system: str | None = None, **fields: Any) -> "Request":
        """For the first message of a conversation."""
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
    def is_plain_text(self) -> bool:
        """Whether it does without tools, images and a response format."""
        parts = (part for message in self.messages for part in message.parts)
        uses_tools = self.tools or any(message.role == "tool" for message in self.messages)
        only_text = all(isinstance(part, Text) for part in parts)
        return only_text and not uses_tools and self.response_format is None

    def with_last_text(self, text: str) -> "Request":
        return replace(self, messages=(*self.messages[:-1], self.messages[-1].with_text(text)))
