"""These say what one of an engine's slots holds, and for whom."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from ..fingerprint import Fingerprint

# What put a prompt into the cache: a sent request; a prefix, as the start of the rendered prompt
# or as a chat with a dummy turn; or unsent text.
Kind: TypeAlias = Literal["sent", "raw", "chat", "text"]


@dataclass(eq=False)
class Lease:
    """A lease is one text box's claim on an engine."""

    user: str = ""  # if an application has named one
    active_until: float = 0
    early: int = 0  # its early requests in flight
    restored_tokens: int = 0  # from the last slot file
    held: "Held | None" = None  # on an engine without slots


class Early(NamedTuple):
    """This is the end of a prompt that early work has computed, and no message has used yet."""

    start: int = 0  # in characters
    tokens: float = 0
    seconds: float = 0


@dataclass(eq=False)
class Held:
    prompt: Fingerprint
    kind: Kind
    lease: Lease
    at: float
    is_named: bool = False  # so it is in this very slot, and not one that the engine has picked
    calls_tool: bool = False  # so its next request will come without any typing
    tokens: int = 0  # at least; all of them if it `is_counted`
    is_counted: bool = False
    is_raw: bool = False  # it went as a start of the rendered request
    seconds: float = 0  # that computing all of it has taken, as far as we have seen
    early: Early = field(default_factory=Early)
    is_guess: bool = False  # it is a remembered chat, which nobody has gone on with yet
    piece_end: int = 0  # in the rendered prompt, if it is just a start of that

    def tokens_in(self, other: Fingerprint) -> int:
        """Return about how many of its tokens another prompt starts with."""
        return self.tokens * self.prompt.shared_chars(other) // max(1, self.prompt.chars)
