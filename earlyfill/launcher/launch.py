"""A launch follows one run of a program. It warms what the last one saved, and saves this one's."""

import asyncio
import math
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

from ..backends.interface import Prefix
from ..errors import EarlyfillError
from ..proxy.prediction import Exchange, Prediction, last_from
from ..proxy.proxy import Outcome, Proxy, Watcher
from ..proxy.spellings import AppSpellings
from ..speculation.box import TextBox
from ..wire import WIRES
from ..wire.interface import Envelope, WireRequest
from .instructions import (
    as_of_today,
    has_history,
    leading_texts,
    may_be_for_title,
    prefix_of,
    setup_of,
)
from .keys import keys_from, sources_of
from .prefix_files import PrefixFile, SavedPrefix
from .quotes import quoting, resumes, tasks_in
from .shapes import Shape
from .side_gate import SideGate

_ENTER_SECONDS = 0.3  # a key may be the Enter, whose message mustn't meet a warm-up
# While keys go on, the pause between two warm-ups doubles, so that two terminals on one slot don't
# keep displacing each other.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 1, 30
_APPROVAL_SECONDS = 60  # so soon after a tool call, a key most likely approves it
_KEPT_TEXTS = 16


@dataclass(eq=False)
class _FirstMessage:
    """This is the request that so far looks most like the person's first message."""

    request: WireRequest
    shape: Shape
    arrived_at: float
    warming: str  # what had been warmed by then, in words
    asked: list[str]  # the messages that had been sent by then, which it may quote
    waited: float = math.inf
    was_refused: bool = False
    is_continued: bool = False  # so it is certainly no side request

    def gives_way_to(self, shape: Shape) -> bool:
        return self.was_refused or (not self.is_continued and shape.outweighs(self.shape))


class Launch(Watcher):
    def __init__(self, proxy: Proxy, file: PrefixFile) -> None:
        self._proxy, self._file, self._loop = proxy, file, asyncio.get_running_loop()
        self._saved, self._start = self._load()
        self._gate = SideGate(bool(self._saved and self._saved.waits_for_side))
        self._first: _FirstMessage | None = None
        self._asked: deque[str] = deque(maxlen=_KEPT_TEXTS)
        self._last: tuple[WireRequest, Outcome, float] | None = None  # no side request; its end
        self._next: WireRequest | None = None  # as predicted from that one
        self._running: dict[int, bool] = {}  # whether each is a side request, by its identity
        self._box: TextBox | None = None  # of the last warm-up
        self._pause, self._key_at, self._warmed_at = _SHORTEST_PAUSE, -math.inf, -math.inf
        self._due: asyncio.TimerHandle | None = None
        self._save_error = ""

    def warm(self) -> None:
        """Warm the chat's next turn, or before any message, the prefix that was saved."""
        self._due, self._warmed_at = None, self._loop.time()
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        if not (self._running or self._obstacle()):
            with suppress(EarlyfillError):  # the next request can't be sent early
                if wanted := self._next_request() if self._last else self._start:
                    box = self._last[1].box if self._last else None
                    self._box = self._proxy.prefixes.warm_for_terminal(wanted, box)

    def note_key(self) -> None:
        now = self._loop.time()
        if now - self._key_at > _LONGEST_PAUSE:
            self._pause = _SHORTEST_PAUSE
        self._key_at = now
        if not (self._due or self._running):
            due = max(now + _ENTER_SECONDS, self._warmed_at + self._pause)
            self._due = self._loop.call_at(due, self.warm)

    async def admit(self, request: WireRequest, hang_up: asyncio.Future[None]) -> bool:
        if self._due:
            self._due.cancel()
        self._due, self._pause = None, _SHORTEST_PAUSE
        if is_side := self._judge(request):
            self._gate.note_side(id(request))
            if self._box and self._proxy.backend.info.has_one_slot:
                await self._gate.hold(hang_up)
        else:
            self._gate.note_step()
            if self._box and self._start and not (self._last or self._is_current(request)):
                self._box.clear()  # the rest of its warm-up would only be in the way
        self._running[id(request)] = is_side
        return is_side

    def end(self, request: WireRequest, outcome: Outcome) -> None:
        if self._running.pop(id(request)):
            self._gate.end_side(id(request))
            if not self._last:  # it may have displaced the saved prefix
                self.note_key()
        else:
            self._gate.end_step(bool(outcome.reply and outcome.reply.calls_tool))
            self._last, self._next = (request, outcome, self._loop.time()), None
        if (first := self._first) and request is first.request:
            first.waited = outcome.box.first_token_at - first.arrived_at
            first.was_refused = 400 <= outcome.status < 500
            if request.tools:  # else it may yet prove to be for a title
                self.save()

    def save(self) -> None:
        if not (first := self._first) or first.was_refused:
            return
        if (saved := self._saved_shape()) and saved.rank > first.shape.rank:
            return  # the person has sent nothing
        request, wire = first.request, first.request.wire
        is_doubtful = may_be_for_title(request) and not first.is_continued
        if has_history(request) or resumes(self._file.command) or (is_doubtful and self._saved):
            return
        said = [each.text for each in request.messages[len(leading_texts(request)) :]]
        tasks = (each for each in tasks_in(self._file.command) if each != request.body.get("model"))
        # A file of version 1 may hold a task, so its text doesn't count as known instructions.
        before = self._saved and self._saved.version > 1 and self._start and self._start.body
        quotes = quoting({*said, *first.asked}, tasks)
        prefix = SavedPrefix(
            version=2,
            program=self._file.program,
            folder=self._file.folder,
            engine=self._file.engine,
            saved_at=datetime.now(UTC),
            route=wire.path,
            headers=tuple(h for h in request.envelope.keyed if h[0] in wire.version_headers),
            body=setup_of(request) if is_doubtful else prefix_of(request, quotes, before or {}),
            is_streamed=request.is_streamed,
            keys=sources_of(request.envelope),
            waits_for_side=self._gate.waits_for_side,
        )
        try:
            self._file.save(prefix)
        except OSError as error:
            self._save_error = f" The prefix could not be saved: {error.strerror}."

    def summary(self) -> str:
        if not (first := self._first):
            return f"earlyfill {self._warming()}. No message was sent."
        wait = "got no text" if first.waited == math.inf else f"waited {first.waited:.2f} s"
        return f"earlyfill {first.warming}. The first message {wait}.{self._save_error}"

    def _load(self) -> tuple[SavedPrefix | None, WireRequest | None]:
        saved = self._file.load()
        if saved and (wire := next((each for each in WIRES if each.path == saved.route), None)):
            with suppress(EarlyfillError, ValueError):
                body = as_of_today(saved.body, saved.saved_at)
                keys = () if self._proxy.settings.backend_key else keys_from(saved.keys)
                return saved, self._proxy.read_early(wire, body, Envelope(saved.headers + keys), 0)
        return None, None

    def _judge(self, request: WireRequest) -> bool:
        """Tell whether it is a side request. If it outweighs all before it, it is the first."""
        first, shape = self._first, Shape.of(request, request.is_streamed)
        self._asked.append(shape.asked)
        if not first or first.gives_way_to(shape):
            warming = self._warming(is_stale=not self._is_current(request))
            first = self._first = _FirstMessage(
                request, shape, self._loop.time(), warming, [*self._asked]
            )
        elif shape.opening == first.shape.opening and last_from("assistant", request) is not None:
            first.is_continued = True
        return any(each and each.outweighs(shape) for each in (first.shape, self._saved_shape()))

    def _saved_shape(self) -> Shape | None:
        """It no longer counts once this launch has shown what its chats look like."""
        if not (self._saved and self._start) or (self._first and self._first.is_continued):
            return None
        return Shape.of(self._start, self._saved.is_streamed)

    def _is_current(self, request: WireRequest) -> bool:
        return bool(self._start and Prefix(self._start).starts(request))

    def _next_request(self) -> WireRequest | None:
        assert self._last
        request, (_, _, reply), ended_at = self._last
        read, wire, at = self._proxy.read_early, request.wire, last_from("user", request)
        if reply and reply.calls_tool and self._loop.time() - ended_at < _APPROVAL_SECONDS:
            return None
        if not self._next and reply and not reply.calls_tool and at is not None:
            exchange = Exchange(request.messages[at].text, request, reply)
            self._next = Prediction(exchange, None, AppSpellings(), read).next_request
        elif not self._next:  # the person has broken the turn off
            body = wire.with_turns(request.body, [*wire.turns(request.body), wire.blank_turn()])
            self._next = read(wire, body, request.envelope, request.size)
        return self._next

    def _obstacle(self) -> str:
        """Tell why nothing can be warmed, if so."""
        if self._proxy.settings.mode == "off":
            return "the mode is off"
        if not (self._saved or self._last):
            return "it had no prefix for this command, folder and engine"
        return ""

    def _warming(self, is_stale: bool = False) -> str:
        prefix = "a prefix that had changed" if is_stale else "the prefix"
        if self._box and self._box.warmed_tokens:
            return f"warmed about {self._box.warmed_tokens:,} tokens of {prefix}"
        registry = self._proxy.backend.metrics.registry
        if registry.get_sample_value("earlyfill_extra_requests_total", {"kind": "warm_up"}):
            return f"began to warm {prefix}"
        return f"warmed nothing, since {self._obstacle() or 'the engine was not free for it'}"
