"""Messages, and the parts that they are made of. A reply streams as these same parts."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, TypeAlias

Role: TypeAlias = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Reasoning:
    """A model's thinking, which is shown apart from its reply."""

    text: str


@dataclass(frozen=True)
class ToolCall:
    """A model's wish to call a tool. earlyfill never runs one."""

    id: str
    name: str
    arguments: str  # as JSON


@dataclass(frozen=True)
class Image:
    url: str  # may be a data: URL


Part: TypeAlias = Text | Reasoning | ToolCall | Image


@dataclass(frozen=True, init=False)
class Message:
    role: Role
    parts: tuple[Part, ...]
    tool_call_id: str | None  # the call that a tool's message answers

    def __init__(
        self, role: Role, parts: str | Iterable[Part], tool_call_id: str | None = None
    ) -> None:
        """A string stands for one `Text` part."""
        parts = (Text(parts),) if isinstance(parts, str) else tuple(parts)
        vars(self).update(role=role, parts=parts, tool_call_id=tool_call_id)

    @property
    def text(self) -> str:
        """The text parts, joined."""
        return "".join(part.text for part in self.parts if isinstance(part, Text))

    def with_text(self, text: str) -> "Message":
        """The same message with other text, which goes after any other parts."""
        others = [part for part in self.parts if not isinstance(part, Text)]
        return Message(self.role, [*others, Text(text)], self.tool_call_id)


Messages: TypeAlias = tuple[Message, ...]
