"""What the Speculator may ask of a backend. When to ask is the Speculator's business.

A backend opens a `Session` for each conversation. A session must `generate`; the rest is optional.
"""

import asyncio
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from ..core import Finish, Piece, Progress, Relayed, Request
from ..predictors.interface import Predictor

# How much of an unsent message to prefill: all but the last token, which the next key will
# rewrite; all of it; or also the template's tokens that close the turn.
PrefillUntil: TypeAlias = Literal["words", "text", "turn"]
Report: TypeAlias = Callable[[Progress], None]

UNSTATED_CONTEXT = 128_000  # tokens
MOST_PARALLEL_DRAFTS = 3


class BackendInfo(NamedTuple):
    model: str
    context_tokens: int
    can_pause: bool = False  # if not, a draft runs until it ends or is cancelled
    undo_seconds: float = 0  # how long such a draft may outlast an edit, which may be undone
    bills_prefill: bool = False  # so short prompts aren't worth prefilling where drafts follow
    needs_seed: bool = True  # if not, a request has one only if its client gave it
    relays: bool = False  # it passes a request's `original` on, and answers with `Relayed`
    caveats: Sequence[str] = ()  # what it can't promise
    cache_advice: str = ""  # what to change if prefilling doesn't shorten the wait


class Owner(NamedTuple):
    """Whose a session is. Without authentication, each conversation is its own user."""

    conversation: str
    user: str
    tenant: str
    is_stored: bool = True  # if not, nothing of it may reach a disk


class SessionState(NamedTuple):
    load: float = 0  # how busy other users are keeping the engine, from 0 to 1
    is_overloaded: bool = False  # replies need all of this machine, so other work delays them
    passes: int = 0  # all that its paused drafts and its predictions have taken
    speculative_tokens: int = 0  # since its last reply
    pass_seconds: float = 0  # as measured, if it can pause
    parallel_drafts: int = 1  # how many it has room to run at once


class Allowance(NamedTuple):
    """Draft until the reply has `chars` characters, in at most `passes` forward passes."""

    chars: int
    passes: int
    done: asyncio.Future[Any]  # the backend resolves it; if it is cancelled, the backend pauses


class Control:
    """Steers one call of `generate`, and takes its output. Until promoted, that is a draft."""

    def __init__(self, receive: Callable[[Piece], None]) -> None:
        self._loop, self._receive = asyncio.get_running_loop(), receive
        self.submitted: asyncio.Future[float] = self._loop.create_future()  # at time.monotonic()
        self.cancelled: asyncio.Future[None] = self._loop.create_future()
        self.pieces = self.early_pieces = 0  # in all, and before the submit
        self.sent_request: Request | None = None  # a draft's may be spelt differently
        self.began_early = False
        self._began_at = self._first_piece_at = self._promoted_at = math.inf  # the loop's clock
        self._allowances: asyncio.Queue[Allowance | None] = asyncio.Queue()

    @property
    def is_held(self) -> bool:
        """Whether it is a draft that is still wanted."""
        return not (self.submitted.done() or self.cancelled.done())

    @property
    def head_start(self) -> float:
        """The seconds of waiting for the first piece that were over before the submit."""
        return max(0, min(self._first_piece_at, self._promoted_at) - self._began_at)

    @property
    def first_piece_seconds(self) -> float:
        """How long the backend took to it. Only for one that has had a piece."""
        return self._first_piece_at - self._began_at

    def begin(self) -> None:
        """The backend starts the work, or starts it again. Until then, a draft has cost nothing."""
        self._began_at, self.began_early = self._loop.time(), not self.submitted.done()

    def emit(self, piece: Piece) -> None:
        """The backend's next piece of the reply, with any `<think>` tags left in."""
        if not self.pieces:
            self._first_piece_at = self._loop.time()
        self.pieces += 1
        self.early_pieces += self.is_held
        self._receive(piece)

    async def allow(self, chars: int, passes: int) -> None:
        """Returns once the backend has got that far. Cancelling this pauses the draft."""
        done = self._loop.create_future()
        self._allowances.put_nowait(Allowance(chars, passes, done))
        try:
            await self.wait_for(done)
        finally:
            done.cancel()

    async def wait_for(self, work: asyncio.Future[Any]) -> None:
        """Until it is done, or this reply is cancelled. Cancelling the wait leaves both alone."""
        await asyncio.wait([work, self.cancelled], return_when=asyncio.FIRST_COMPLETED)

    async def next_allowance(self) -> Allowance | None:
        """For a backend that can pause. None at the submit, after which there is no limit."""
        return await self._allowances.get()

    def promote(self, request: Request, submitted_at: float) -> None:
        self.sent_request, self._promoted_at = request, self._loop.time()
        self.submitted.set_result(submitted_at)
        self._allowances.put_nowait(None)

    def cancel(self) -> None:
        """End the reply where it is."""
        if not self.cancelled.done():
            self.cancelled.set_result(None)

    def give_up(self) -> None:
        """The backend withdraws its draft, unless that has been submitted meanwhile."""
        if self.is_held:
            self.cancel()


class Session(ABC):
    """One conversation's place in a backend. Each piece of work replaces the one before.

    Only drafts may overlap, up to `parallel_drafts`.
    """

    predictor: Predictor | None = None
    """One that also asks the model. That prefills too, and takes up to two passes."""

    @property
    def state(self) -> SessionState:
        return SessionState()

    @abstractmethod
    async def generate(self, request: Request, control: Control) -> Finish:
        """Write the reply to `control.emit`. May raise EarlyfillError."""

    async def prefill(self, request: Request, until: PrefillUntil) -> None:
        """Start to cache an unsent request."""

    async def tokenize(self, request: Request, *, urgent: bool) -> list[int] | None:
        """The prompt, if the backend has a tokenizer. It is `urgent` after a submit."""
        return None

    def forget_unsent(self) -> None:
        """Stop prefilling, and drop all that is left of unsent requests."""

    def close(self, erase: bool) -> None:
        """Free its memory. With `erase`, also whatever it has written to disk."""


class Backend(ABC):
    @property
    @abstractmethod
    def info(self) -> BackendInfo: ...

    @abstractmethod
    def open(self, owner: Owner, report: Report) -> Session:
        """A new session, which reports the progress of its speculation."""

    async def is_ready(self) -> bool:
        """Whether a reply can be served. Answers within seconds."""
        return True

    async def models(self) -> Relayed | None:
        """The engine's own list, if it relays. May raise EarlyfillError."""
        return None

    def expire(self) -> None:
        """Start to delete what it has written to disk, and is older than the retention."""

    async def close(self) -> None:
        """Called once, after every session is closed."""
