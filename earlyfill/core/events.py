"""What comes of a request: progress while it is typed, then its reply's pieces and a Finish."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from .messages import Reasoning, Text, ToolCall

Adoption: TypeAlias = Literal["whole", "part", "none"]
FinishReason: TypeAlias = Literal["stop", "length", "tool_calls", "cancelled"]


@dataclass(frozen=True)
class Progress:
    """How far the work on an unsent message has got."""

    prefilled_tokens: int = 0
    prefilled_chars: int | None = None
    rolled_back_tokens: int = 0
    drafted_tokens: int = 0


@dataclass(frozen=True)
class Usage:
    """What a reply cost. None stands for a figure that wasn't measured."""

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
    """A reply's last event."""

    reason: FinishReason = "stop"
    usage: Usage = Usage()


Piece: TypeAlias = Text | Reasoning | ToolCall
Event: TypeAlias = Piece | Finish
