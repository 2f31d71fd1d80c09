"""What a session may ask of an engine. When to ask is the session's business."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, TypeAlias

from ..core.request import Chat
from ..protocol import Reason, Stats, Status

# How much of an unsent message to prefill: all but the last token, which the next key will
# rewrite; all of it; or also the template's tokens that close the turn.
Extent: TypeAlias = Literal["words", "text", "turn"]


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float | None  # None: the model's own
    top_p: float | None
    seed: int
    stop: tuple[str, ...] = ()
    prefix: str = ""  # the reply goes on from this, and doesn't repeat it

    def room_for_prompt(self, context_tokens: int) -> int:
        return context_tokens - min(self.max_tokens, context_tokens // 2)


@dataclass(frozen=True)
class Outcome:
    reason: Reason
    stats: Stats


class Ending(NamedTuple):
    """The chance that the final message is what was typed, followed by `rest`."""

    rest: str
    chance: float


class Owner(NamedTuple):
    """Whose a slot is. Without authentication, each conversation is its own user."""

    conversation: str
    user: str
    tenant: str


class Slot(Protocol):
    """One conversation's cache. It does one thing at a time: each call replaces the last."""

    @property
    def drafting_passes(self) -> int:
        """The forward passes that forecasts and drafts have taken so far."""

    @property
    def load(self) -> float:
        """How busy other users are keeping the engine, from 0 to 1."""

    @property
    def overloaded(self) -> bool:
        """Whether replies need all of this machine, so that any other work would delay them."""

    async def fits(self, chat: Chat, sampling: Sampling, *, submitted: bool) -> bool:
        """Whether the prompt leaves room for the reply. It depends on the text alone."""

    async def prefill(self, chat: Chat, extent: Extent) -> None:
        """Start to cache an unsent message."""

    async def forecast(self, chat: Chat, *, guess: bool) -> list[Ending]:
        """Prefill, and say how the message may end. Without `guess`, only whether it has."""

    async def draft(self, chat: Chat, sampling: Sampling, *, chars: int, passes: int) -> None:
        """Hold a reply of `chars` characters, spending at most `passes`. Cancelling pauses it."""

    async def reply(
        self, chat: Chat, sampling: Sampling, write: Callable[[str], None], cancel: asyncio.Event
    ) -> Outcome:
        """Write the reply, starting with its draft if there is one. May raise EarlyfillError.

        Thinking comes first, between <think> and </think>.
        """

    def forget_unsent(self) -> None:
        """Stop speculating, and drop all that came of it."""

    def close(self, erase: bool) -> None:
        """Free its memory. With `erase`, also whatever it has written to disk."""


class Backend(Protocol):
    @property
    def model(self) -> str: ...

    @property
    def context_tokens(self) -> int: ...

    @property
    def caveats(self) -> list[str]:
        """What it can't promise."""

    @property
    def cache_advice(self) -> str:
        """What to change if warming doesn't shorten the wait."""

    async def is_ready(self) -> bool:
        """Whether a reply can be served. Answers within seconds."""

    def open(self, owner: Owner, report: Callable[[Status], None]) -> Slot:
        """A new slot, which reports the progress of its speculation."""

    async def close(self) -> None: ...
