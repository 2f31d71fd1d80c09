"""This module defines what speculation may ask of a backend. When to ask is not its business.

A backend opens a `Session` for each text box. A session must `generate`; the rest is optional.
"""

import asyncio
import math
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Literal, NamedTuple, TypeAlias

from ..core import Finish, Piece, Progress, Reasoning, Request, Text, Verbatim
from ..metrics import Metrics
from ..predictors.interface import Predictor
from ..wire import WIRES
from ..wire.interface import AnswerPiece, Envelope
from .fingerprint import Fingerprint
from .slot_records import FileKind

# How much of an unsent message to prefill: all but the last token, which the next key will
# rewrite; all of it; or also the template's tokens that close the turn.
PrefillUntil: TypeAlias = Literal["words", "text", "turn"]
Function: TypeAlias = Callable[[Request], AsyncGenerator[Any]]  # a host's own backend
Report: TypeAlias = Callable[[Progress], None]
# An engine that bills asks before each warm-up, with the characters that it would add to its cache.
PayForWarmUp: TypeAlias = Callable[[int], bool]

UNSTATED_CONTEXT = 128_000  # tokens
MOST_PARALLEL_DRAFTS = 3
KEPT_SECONDS = 8 * 3600  # after that, an engine is taken to have lost a prompt that nobody has used
QUIET_SECONDS = 2  # without a request or a sign of someone, before a slot file is saved
SLOT_FOLDER_ADVICE = (
    "Start llama-server with --slot-save-path FOLDER, and after a restart it will restore "
    "these instructions in a moment, instead of computing about {:,} tokens."
)


class BackendInfo(NamedTuple):
    model: str
    context_tokens: int
    paid_in: Literal["passes", "requests"] = "requests"  # the budget for its early work
    undo_seconds: float = 0  # how long a draft may outlast an edit, which may be undone
    needs_seed: bool = True  # if not, a request has one only if its client gave it
    relays: bool = False  # it passes an application's body on, and answers with the engine's bytes
    bills: bool = False  # for each request
    has_one_slot: bool = False  # so each request displaces the last one's cache
    takes_guesses: bool = True  # a warm-up that is partly wrong costs little
    has_slots: bool = False
    saves_files: bool = False  # as far as is known
    lacks_slot_folder: bool = False  # with which it would
    salts_cache: bool = False  # a user's requests reuse nothing of a session that isn't theirs
    has_cache: bool = True
    has_reused: bool = True  # a service is believed to cache only once it has shown that
    shares_text: bool = False  # a message may stay cached for others, out of a trial's reach
    caveats: Sequence[str] = ()  # what it can't promise
    cache_advice: str = ""  # what to change if prefilling doesn't shorten the wait


class Owner(NamedTuple):
    """This tells whose a session is. Without authentication, each conversation is its own user."""

    conversation: str
    user: str
    tenant: str
    is_stored: bool = True  # if not, nothing of it may reach a disk
    is_known: bool = True  # if not, a stranger may get this session next


class LastUse(NamedTuple):
    mark: str | None = None  # it changes with each request; "" if the cache is empty
    is_ours: bool = False


class LastSession(NamedTuple):
    """This tells what a program's last launch has left in the engine's cache."""

    chars: int  # after the prefix
    last_use: str | None  # the mark that it left
    ended_at: float  # a Unix time


class Prefix(NamedTuple):
    """A prefix is all of a request before its last message's text. None of it is unsent."""

    request: Request
    is_awaited: bool = False  # someone has given a sign that they are about to write
    is_guess: bool = False  # it is a new chat's, but they may go on with an earlier one instead
    ends_in_system: bool = False  # it ends with the system prompt's text, as what follows varies
    last_session: LastSession | None = None
    is_rough: bool = False  # any part of it may be wrong, so no message must wait long for it
    may_load: bool = False  # its model, even though nobody is waiting

    def fingerprint(self) -> Fingerprint:
        whole = Fingerprint.of(self.request.with_last_text(""))
        if not self.ends_in_system:
            return whole
        # The real prompt goes on in the last block.
        return whole.up_to(sum(len(each.text.strip()) for each in self.request.messages) - 1)


class Wish(NamedTuple):
    """This asks for a prefix to be saved as a slot file, in place of the one of that name."""

    kind: FileKind
    name: str
    prefix: Prefix
    is_last: bool = False  # no better moment will come, so it doesn't wait for a quiet one


class Passed(NamedTuple):
    """This request goes to the engine as it is, with no early work."""

    method: str
    path: str
    envelope: Envelope
    data: bytes

    @property
    def generates(self) -> bool:
        """Tell whether it takes a slot, as a completion does."""
        return self.path in ("/v1/completions", "/api/generate", *(each.path for each in WIRES))


class SessionState(NamedTuple):
    load: float = 0  # how busy other users are keeping the engine, from 0 to 1
    is_overloaded: bool = False  # replies need all of this machine, so other work delays them
    passes: int = 0  # the forward passes spent on this session's drafts and predictions
    speculative_tokens: int = 0  # since its last reply
    pass_seconds: float = 0  # as measured, if it is paid in passes
    parallel_drafts: int = 1  # how many it has room to run at once
    refusal: str = ""  # why its last early work was left undone, as the rest of a sentence
    has_failed: bool = False  # that was for an error
    delays_replies: bool = False  # others' replies are being computed on this machine just now


@dataclass
class EngineWork:
    """This is what a backend has seen of one reply's prompt, beyond the engine's own answer."""

    is_counted: bool = True  # the answer's count of reused tokens is true, and tells of this prompt
    first_tokens: int = 0  # we have had the engine compute these for it just before, in so long
    first_seconds: float = 0
    hiding_seconds: float = 0  # for which the whole prompt went first, to hide unsent text
    queued_seconds: float = 0  # behind our own early work
    lost_at: float = -math.inf  # when the model was last seen unloaded, or the engine restarted
    was_displaced: bool = False  # another request is known to have taken its slot
    keeps_displaced: bool = True
    rolls_back: bool | None = None  # to any token, if that is known
    early_tokens: int = 0  # that early work had computed or restored, and it has reused
    saved_seconds: float = 0  # by that work, less the wait for it


class DraftState(Enum):
    """A draft leaves HELD once, and for good. A reply that nobody drafted starts as ADOPTED."""

    HELD = auto()
    ADOPTED = auto()
    DISCARDED = auto()


class Control:
    """A control steers one call of `generate`, and takes its output."""

    def __init__(self, receive: Callable[[Piece], None], pay: Callable[[], bool]) -> None:
        self._loop, self._receive, self._pay = asyncio.get_running_loop(), receive, pay
        self.state = DraftState.HELD
        self.submitted: asyncio.Future[float] = self._loop.create_future()  # at time.monotonic()
        self.cancelled: asyncio.Future[None] = self._loop.create_future()
        self.sent_request: Request | None = None  # it equals the draft's, but its JSON may differ
        self.began_early = self.has_output = False
        self.work = EngineWork()
        self.written: list[Text | Reasoning] = []  # which the engine then has cached
        self.paid_requests = self.tokens = self.early_tokens = 0
        self._began_at = self.first_token_at = self._adopted_at = math.inf  # the loop's clock
        self.unread, self._was_read = 0, asyncio.Event()

    @property
    def is_held(self) -> bool:
        return self.state is DraftState.HELD

    @property
    def head_start(self) -> float:
        """Return the seconds of waiting for the first token that were over before the submit."""
        return max(0, min(self.first_token_at, self._adopted_at) - self._began_at)

    @property
    def first_token_seconds(self) -> float:
        """Return how long the backend took to its first token, which must have come."""
        return self.first_token_at - self._began_at

    def pay(self) -> bool:
        """Tell whether a request may go out for this reply. A draft's is taken from the budget."""
        if is_paid := self.is_held and self._pay():
            self.paid_requests += 1
        return is_paid or self.state is DraftState.ADOPTED

    def begin(self) -> None:
        """The backend starts the work, or starts it again."""
        self._began_at, self.began_early = self._loop.time(), not self.submitted.done()

    def count_token(self, *output: Text | Reasoning) -> None:
        """A backend that has no count of its own calls this for each piece of the reply."""
        self.written += output
        self.first_token_at = min(self.first_token_at, self._loop.time())
        self.tokens += 1
        self.early_tokens += self.is_held

    def emit(self, piece: Piece, size: int = 0) -> None:
        """Pass on the reply's next piece, with any `<think>` tags left in."""
        if not isinstance(piece, Verbatim):  # which may be no more than a head, or a comment
            self.first_token_at = min(self.first_token_at, self._loop.time())
        self.has_output, self.unread = True, self.unread + size
        self._receive(piece)

    async def wait_for_reader(self) -> None:
        """Wait until the pieces so far have been read. Their sizes add up to `unread`."""
        self._was_read.clear()
        await self._was_read.wait()

    def mark_read(self) -> None:
        self.unread = 0
        self._was_read.set()

    async def wait_for(self, work: asyncio.Future[Any]) -> None:
        """Wait until the work is done or this reply is cancelled. Neither is cancelled by it."""
        await asyncio.wait([work, self.cancelled], return_when=asyncio.FIRST_COMPLETED)

    def adopt(self, request: Request, submitted_at: float) -> None:
        self.state, self.sent_request = DraftState.ADOPTED, request
        self._adopted_at = self._loop.time()
        self.submitted.set_result(submitted_at)

    def cancel(self) -> None:
        """End the reply where it is."""
        if self.is_held:
            self.state = DraftState.DISCARDED
        if not self.cancelled.done():
            self.cancelled.set_result(None)

    def give_up(self) -> None:
        """The backend withdraws its draft, unless that has been adopted meanwhile."""
        if self.is_held:
            self.cancel()


class Session(ABC):
    """A session is one text box's place in a backend. Each piece of work replaces the one before.

    Only drafts may overlap, up to `parallel_drafts`.
    """

    predictor: Predictor | None = None
    """This predictor also asks the model. That prefills too, and takes up to two passes."""

    may_restore = False
    """Whether the next reply may first have a slot file restored, which counts as early work."""

    @property
    def state(self) -> SessionState:
        return SessionState()

    @abstractmethod
    async def generate(self, request: Request, control: Control) -> Finish | None:
        """Write the reply to `control.emit`, and return its last event if it has one."""

    async def advance(self, control: Control, chars: int, passes: int) -> None:
        """Take a draft that far, if drafts pause by themselves. Cancelling this pauses it."""

    async def prefill(self, request: Request, until: PrefillUntil, pay: PayForWarmUp) -> None:
        """Start to cache an unsent request."""

    async def warm(self, prefix: Prefix, pay: PayForWarmUp) -> None:
        """Start to cache a prefix, unless that would displace a chat or a model that is in use."""

    async def settled(self) -> None:
        """Wait until the warming has ended."""

    async def tokenize(self, request: Request, *, urgent: bool) -> list[int] | None:
        """Return the prompt, if the backend has a tokenizer. It is `urgent` after a submit."""
        return None

    def forget_unsent(self) -> None:
        """Stop prefilling, and drop all that is left of unsent requests."""

    def close(self, erase: bool) -> None:
        """Free its memory. With `erase`, also delete whatever it has written to disk."""


class Backend(ABC):
    metrics: Metrics

    @property
    @abstractmethod
    def info(self) -> BackendInfo: ...

    @abstractmethod
    def open(self, owner: Owner, report: Report) -> Session:
        """Return a new session, which reports the progress of its speculation."""

    async def is_ready(self) -> bool:
        """Tell within seconds whether a reply can be served."""
        return True

    def pass_on(self, passed: Passed) -> AsyncGenerator[AnswerPiece]:
        """Yield the engine's answer to a request for another route. Only one that relays can."""
        raise NotImplementedError

    async def last_use(self, request: Request) -> LastUse:
        """Tell of the last request for this one's model, from any client."""
        return LastUse()

    async def save(self, wish: Wish) -> bool:
        """Return False if now is no time for it, and a later one may be."""
        return True

    async def unload(self, model: str) -> None:
        """Unload this model, or with "" the server's, if the engine can load it again itself."""

    def expire(self) -> None:
        """Start to delete what it has written to disk, and is older than the retention."""

    async def close(self) -> None:
        """This is called once, after every session is closed."""
