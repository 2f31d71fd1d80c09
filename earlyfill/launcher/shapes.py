"""No field tells a program's real request from one for a title, so their shapes are compared."""

from typing import NamedTuple, Self

from pydantic_core import to_json

from ..wire.interface import WireRequest
from .instructions import leading_texts

_OPENING_CHARS, _LEAST_QUOTE = 256, 8


class Shape(NamedTuple):
    rank: tuple[bool, bool]  # whether it has tools, and whether it is streamed
    opening: str  # of its instructions, which may end in a clock
    prefix_chars: int
    asked: str
    texts: list[str]

    @classmethod
    def of(cls, request: WireRequest, is_streamed: bool) -> Self:
        instructions, tools = "".join(leading_texts(request)), request.body.get("tools")
        return cls(
            (bool(tools), is_streamed),
            instructions[:_OPENING_CHARS],
            len(instructions) + (len(to_json(tools)) if tools else 0),
            request.last_text.strip(),
            [each.text.strip() for each in request.messages[-4:]],
        )

    def outweighs(self, other: Self) -> bool:
        """Tell whether the other is a side request beside this one."""
        if self.rank != other.rank:
            return self.rank > other.rank
        if self.opening and self.opening == other.opening:
            return False
        if other._quotes(self) != self._quotes(other):
            return other._quotes(self)
        return self.prefix_chars > 2 * other.prefix_chars

    def _quotes(self, other: Self) -> bool:
        """A next turn has the message too, but as a turn of its own."""
        is_long = len(other.asked) >= _LEAST_QUOTE and other.asked not in self.texts
        return is_long and any(other.asked in each for each in self.texts)
