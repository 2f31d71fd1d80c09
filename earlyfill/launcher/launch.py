"""A launch follows one run of a program. It warms what the last one saved, and saves this one's."""

import asyncio
import math
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

from ..backends.fingerprint import Fingerprint
from ..backends.interface import KEPT_SECONDS, LastSession, Prefix
from ..errors import EarlyfillError
from ..proxy.proxy import Proxy
from ..proxy.shapes import Shape, conversation_of, has_history, is_side
from ..proxy.titles import Race
from ..proxy.tracker import Completion, Watcher
from ..speculation.box import TextBox
from ..wire import WIRES
from ..wire.interface import Envelope, Json, WireRequest
from .instructions import as_of_today, leading_texts, may_be_for_title, prefix_of, setup_of
from .keys import keys_from, sources_of
from .prefix_files import PrefixFile, SavedPrefix
from .quotes import quoting, resumes, tasks_in

_ENTER_SECONDS = 0.3  # a key may be the Enter, whose message mustn't meet a warm-up
# While keys go on, the pause between two warm-ups doubles, so that two terminals on one slot don't
# keep displacing each other.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 1, 30
_APPROVAL_SECONDS = 60  # so soon after a tool call, a key most likely approves it


@dataclass(eq=False)
class _FirstMessage:
    """This is the request that so far looks most like the person's first message."""

    completion: Completion
    warming: str  # what had been warmed by then, in words
    asked: list[str]  # the messages that had been sent by then, which it may quote
    waited: float = math.inf
    is_continued: bool = False  # so it is certainly no side request

    @property
    def was_refused(self) -> bool:
        return 400 <= self.completion.status < 500

    def gives_way_to(self, request: WireRequest) -> bool:
        ours = self.completion.request
        is_lesser = is_side(ours, [Shape.of(request)]) and not is_side(request, [Shape.of(ours)])
        return self.was_refused or (is_lesser and not self.is_continued)


class Launch(Watcher):
    def __init__(self, proxy: Proxy, file: PrefixFile) -> None:
        self._proxy, self._tracker, self._file = proxy, proxy.tracker, file
        self._loop, self.race, self._tracker.watcher = asyncio.get_running_loop(), Race(), self
        self._saved, self._start = self._load()
        self._first: _FirstMessage | None = None
        self._asked: deque[str] = deque(maxlen=16)
        self._typed: deque[bytes] = deque(maxlen=16)  # conversations; any other is a subagent's
        self._chat: Completion | None = None  # the last of those that has ended
        self._box: TextBox | None = None  # of the last warm-up
        self._pause, self._key_at, self._warmed_at = _SHORTEST_PAUSE, -math.inf, -math.inf
        self._asked_at = self._tool_called_at = -math.inf
        self._due: asyncio.TimerHandle | None = None
        self._last_session: LastSession | None = None
        self._save_error, self._has_lost_track = "", False

    def warm(self) -> None:
        """Warm the chat's next turn, or before any message, the prefix that was saved."""
        self._due, self._warmed_at = None, self._loop.time()
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        if self._tracker.running or self._warmed_at - self._tool_called_at < _APPROVAL_SECONDS:
            return
        if self._chat:
            self._box = self._tracker.warm_next_turn(self._chat, is_awaited=True)
        elif self._start and not self._has_lost_track:
            self._box = self._tracker.warm(self._start)

    def note_key(self) -> None:
        if self._loop.time() - self._key_at > _LONGEST_PAUSE:
            self._pause = _SHORTEST_PAUSE
        self._key_at = self._loop.time()
        self._warm_soon()

    def begin(self, completion: Completion) -> None:
        request, first, shape = completion.request, self._first, Shape.of(completion.request)
        if self._due:
            self._due.cancel()
        self._due, self._pause = None, _SHORTEST_PAUSE
        self._asked.append(shape.asked)
        if not first or first.gives_way_to(request):
            self._first = _FirstMessage(completion, self._warming(request), [*self._asked])
        elif has_history(request):
            first.is_continued |= shape.opening == Shape.of(first.completion.request).opening
        if not completion.is_side:
            if self._key_at >= self._asked_at or not self._typed:
                self._typed.append(conversation_of(request))
            self._asked_at = math.inf

    def end(self, completion: Completion) -> None:
        if not completion.is_side:
            self._asked_at = self._loop.time()
            self._tool_called_at = self._asked_at if completion.calls_tool else -math.inf
            if conversation_of(completion.request) in self._typed:
                self._chat = completion
        elif not self._chat:  # it may have displaced the saved prefix
            self._warm_soon()
        if (first := self._first) and completion is first.completion:
            first.waited = completion.box.first_token_at - completion.arrived_at
            if completion.request.tools:  # else it may yet prove to be for a title
                self.save()

    def lose_track(self) -> None:
        self._chat, self._has_lost_track = None, True
        self._last_session = LastSession(2**31, None, time.time())

    async def note_exit(self) -> None:
        """Find out what the engine has of this session, which the next launch must not cut back."""
        if chat := self._chat:
            whole = Fingerprint.of(chat.request)
            chars = whole.chars - whole.start_chars + len(chat.reply.text if chat.reply else "")
            self._last_session = LastSession(chars, None, time.time())
            last_use = await self._proxy.backend.last_use(chat.request)
            self._last_session = self._last_session._replace(last_use=last_use)

    def save(self) -> None:
        if not (first := self._first) or first.was_refused:
            return
        request, prefix = first.completion.request, self._saved
        is_doubtful = may_be_for_title(request) and not first.is_continued
        # After a history, the instructions may hold a summary of it, which no search would find.
        if not (has_history(request) or resumes(self._file.command) or (is_doubtful and prefix)):
            prefix = SavedPrefix(
                version=2,
                program=self._file.program,
                folder=self._file.folder,
                engine=self._file.engine,
                saved_at=datetime.now(UTC),
                route=request.wire.path,
                headers=tuple(
                    h for h in request.envelope.keyed if h[0] in request.wire.version_headers
                ),
                body=setup_of(request) if is_doubtful else self._instructions(first),
                is_streamed=request.is_streamed,
                keys=sources_of(request.envelope),
            )
        if prefix and prefix.version > 1:
            prefix.waits_for_title = self._tracker.gate.waits_for_title
            prefix.last_session = self._last_session or prefix.last_session
            try:
                self._file.save(prefix)
            except OSError as error:
                self._save_error = f" The prefix could not be saved: {error.strerror}."

    def summary(self) -> str:
        if not (first := self._first):
            return f"earlyfill {self._warming(None)}. No message was sent."
        wait = "got no text" if first.waited == math.inf else f"waited {first.waited:.2f} s"
        return f"earlyfill {first.warming}. The first message {wait}.{self._save_error}"

    def _instructions(self, first: _FirstMessage) -> Json:
        request = first.completion.request
        later = request.messages[len(leading_texts(request)) :]
        said = [each.text for each in later if each.role == "user"]
        tasks = (each for each in tasks_in(self._file.command) if each != request.body.get("model"))
        # A file of version 1 may hold a task, so its text doesn't count as known instructions.
        known = self._saved.body if self._saved and self._saved.version > 1 else {}
        return prefix_of(request, quoting({*said, *first.asked}, tasks), known)

    def _load(self) -> tuple[SavedPrefix | None, Prefix | None]:
        saved = self._file.load()
        if saved and (wire := next((each for each in WIRES if each.path == saved.route), None)):
            with suppress(EarlyfillError, ValueError):
                body, last = as_of_today(saved.body, saved.saved_at), saved.last_session
                keys = () if self._proxy.settings.backend_key else keys_from(saved.keys)
                request = self._proxy.read_early(wire, body, Envelope(saved.headers + keys), 0)
                self._tracker.chats.append(
                    Shape.of(request)._replace(is_streamed=saved.is_streamed)
                )
                self._tracker.gate.waits_for_title = saved.waits_for_title
                last = last if last and time.time() - last.ended_at < KEPT_SECONDS else None
                return saved, Prefix(request, is_awaited=True, is_guess=True, last_session=last)
        return None, None

    def _warm_soon(self) -> None:
        if not (self._due or self._tracker.running):
            due = max(self._loop.time() + _ENTER_SECONDS, self._warmed_at + self._pause)
            self._due = self._loop.call_at(due, self.warm)

    def _warming(self, sent: WireRequest | None) -> str:
        start, box = self._start, self._box
        if self._proxy.settings.chosen_mode == "off":
            return "warmed nothing, since the mode is off"
        if not start:
            return "warmed nothing, since it had no prefix for this command, folder and engine"
        is_stale = sent and start.fingerprint().chars_beyond(Fingerprint.of(sent))
        prefix = "a prefix that had changed" if is_stale else "the prefix"
        if box and box.warmed_tokens:
            return f"warmed about {box.warmed_tokens:,} tokens of {prefix}"
        registry = self._proxy.backend.metrics.registry
        if registry.get_sample_value("earlyfill_extra_requests_total", {"kind": "warm_up"}):
            return f"began to warm {prefix}"
        return f"warmed nothing, since {(box and box.session.state.refusal) or 'it had no time to'}"
