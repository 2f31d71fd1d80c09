"""A launch follows one run of a program. It warms what the last one saved, and saves this one's."""

import asyncio
import math
import time
from collections import deque

from ..backends.fingerprint import Fingerprint
from ..backends.http.cache import CHARS_PER_TOKEN
from ..backends.interface import SLOT_FOLDER_ADVICE, LastSession, Prefix, Wish
from ..proxy.proxy import Proxy
from ..proxy.shapes import Shape, conversation_of, has_history, system_texts
from ..proxy.titles import Race
from ..proxy.tracker import Completion, Watcher
from ..speculation.box import TextBox
from ..wire.interface import WireRequest
from .commands import resumes
from .engine_notes import EngineNotes
from .first_message import FirstMessage
from .forecast import new_session, resumed_session
from .prefix_files import Found, PrefixFile
from .summary import Totals

_ENTER_SECONDS = 0.3  # a key may be the Enter, whose message mustn't meet a warm-up
# While keys go on, the pause between two warm-ups doubles, so that two terminals on one slot don't
# keep displacing each other.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 1, 30
_APPROVAL_SECONDS = 60  # so soon after a tool call, a key most likely approves it
# After more, a hybrid may have lost its checkpoint at the prefix, and a message might have to wait
# while that is computed again. Then the slot file is saved only once the program has ended.
_FEW_REQUESTS = 8
_OPENING_CHARS, _LOOKING_SECONDS = 64, 1


class Launch(Watcher):
    def __init__(self, proxy: Proxy, file: PrefixFile) -> None:
        self._proxy, self._tracker, self._file = proxy, proxy.tracker, file
        self._loop, self.race, self._tracker.watcher = asyncio.get_running_loop(), Race(), self
        self._keeper, self._notes = proxy.keeper, EngineNotes(file.place.urls)
        self._found = file.load()
        self._start = self._new_session(file.last_session())
        self._expected = self._resumed_session() or self._start  # until a message comes
        if self._expected:
            shape = Shape.of(self._request_of(self._expected))
            is_streamed = self._found.prefix.is_streamed if self._found else shape.is_streamed
            self._tracker.chats.append(shape._replace(is_streamed=is_streamed))
        self._tracker.gate.waits_for_title = self._found and self._found.prefix.waits_for_title
        self._first: FirstMessage | None = None
        self._asked: deque[str] = deque(maxlen=16)
        self._typed: deque[int] = deque(maxlen=16)  # conversations; any other is a subagent's
        self._chat: Completion | None = None  # the last of those that has ended
        self._box: TextBox | None = None  # of the last warm-up
        self._pause, self._key_at, self._warmed_at = _SHORTEST_PAUSE, -math.inf, -math.inf
        self._asked_at = self._tool_called_at = -math.inf
        self._due: asyncio.TimerHandle | None = None
        self._last_session: LastSession | None = None
        self._totals, self._remarks, self._requests = Totals(), "", 0

    def warm(self) -> None:
        """Warm the chat's next turn, or before any message, the prefix that is expected."""
        self._due, self._warmed_at = None, self._loop.time()
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        if self._tracker.running or self._warmed_at - self._tool_called_at < _APPROVAL_SECONDS:
            return
        self._notes.sign()
        if self._chat:
            self._box = self._tracker.warm_next_turn(self._chat, is_awaited=True)
        elif self._expected:
            self._box = self._tracker.warm(self._expected)

    def note_sign(self) -> None:
        """A key has been pressed, or input has come on a pipe."""
        if self._loop.time() - self._key_at > _LONGEST_PAUSE:
            self._pause = _SHORTEST_PAUSE
        self._key_at = self._loop.time()
        self._keeper.postpone()
        self._warm_soon()

    def begin(self, completion: Completion) -> None:
        request, first, shape = completion.request, self._first, Shape.of(completion.request)
        self._notes.sign()
        if self._due:
            self._due.cancel()
        self._due, self._pause = None, _SHORTEST_PAUSE
        self._asked.append(shape.asked)
        if not first or first.gives_way_to(request):
            self._first = FirstMessage(completion, self._warming(request), [*self._asked])
        elif has_history(request):
            first.is_continued |= shape.opening == Shape.of(first.completion.request).opening
        if not completion.is_side:
            if self._key_at >= self._asked_at or not self._typed:
                self._typed.append(_chat_of(request))
            self._asked_at, self._requests = math.inf, self._requests + 1

    def end(self, completion: Completion) -> None:
        self._totals.add(completion)
        if (first := self._first) and completion is first.completion:
            first.waited = completion.box.first_token_at - completion.arrived_at
            if completion.request.tools:  # else it may yet prove to be for a title
                self.save()
        if completion.is_compaction and completion.reply:
            self._chat, self._typed, self._tool_called_at = None, deque(maxlen=16), -math.inf
            self._expected = self._start and self._start._replace(is_guess=False, last_session=None)
            self._keeper.forget_chat()
        elif not completion.is_side:
            self._asked_at = self._loop.time()
            self._tool_called_at = self._asked_at if completion.calls_tool else -math.inf
            if _chat_of(completion.request) in self._typed:
                self._chat = completion
                self._keeper.remember(completion, self._file.place)
        if completion.is_side and not self._chat:  # it may have displaced the prefix
            self._warm_soon()
        for wish in self._wishes():
            is_due = self._requests <= _FEW_REQUESTS and self._tool_called_at == -math.inf
            self._keeper.want(wish) if is_due else self._keeper.withdraw(wish.name)

    async def make_way(self) -> None:
        """Codex's title begins as its chat does, and so cuts the prefix off before it is saved."""
        if self._keeper.has_wishes:
            await self._keeper.finish()

    def lose_track(self) -> None:
        self._chat = self._expected = None
        self._last_session = LastSession(2**31, None, time.time())

    async def note_exit(self) -> None:
        """Save slot files, and note what the engine has, which no launch must cut back."""
        if self._due:
            self._due.cancel()
        if chat := self._chat:
            whole = Fingerprint.of(chat.request)
            chars = whole.chars - whole.start_chars + len(chat.reply.text if chat.reply else "")
            self._last_session = LastSession(chars, None, time.time())
        self.save()
        if not (last := chat.request if chat else self._expected and self._expected.request):
            return
        written = self._count("cache_files_total", event="written")
        await self._keeper.finish(*self._wishes() * bool(chat))
        if chat and self._count("cache_files_total", event="written") > written:
            await self._tracker.settled(
                self._tracker.warm_next_turn(chat, is_awaited=True)
            )  # from RAM
        self._advise()
        try:
            mark, is_ours = await asyncio.wait_for(
                self._proxy.backend.last_use(last), _LOOKING_SECONDS
            )
        except TimeoutError:  # the engine is in a long batch
            return
        if is_ours and self._found:
            self._notes.note_use(mark, self._found.path.stem)
            if chat and self._last_session:
                self._last_session = self._last_session._replace(last_use=mark)

    def save(self) -> None:
        if not (first := self._first) or first.was_refused:
            return
        found = self._found
        is_here = found and found.prefix.folder == self._file.folder
        if prefix := first.prefix(self._file, found and found.prefix):
            self._found = found = Found(prefix, self._file.path)
            self._start = self._new_session(None)
        elif not (found and is_here and found.prefix.version > 1):
            return
        elif found.path == self._file.path:
            found.prefix.was_resumed = has_history(first.completion.request)
        found.prefix.waits_for_title = self._tracker.gate.waits_for_title
        found.prefix.last_session = self._last_session or found.prefix.last_session
        try:
            self._file.save(found)
        except OSError as error:
            self._remarks = f" The prefix could not be saved: {error.strerror}."

    def summary(self) -> str:
        if not (first := self._first):
            return f"earlyfill {self._warming(None)}. No message was sent."
        was_restored = bool(self._count("restored_tokens_total"))
        return self._totals.line(first.waited, was_restored, first.warming) + self._remarks

    def _new_session(self, last: LastSession | None) -> Prefix | None:
        return self._found and new_session(self._proxy, self._found.prefix, self._file.folder, last)

    def _resumed_session(self) -> Prefix | None:
        saved, is_own = self._found and self._found.prefix, self._is_own()
        is_likely = resumes(self._file.command) or (is_own and saved and saved.was_resumed)
        if is_likely and self._proxy.settings.remember_chats:
            return resumed_session(self._proxy, self._file.place, saved)
        return None

    def _is_own(self) -> bool:
        return bool(self._found and self._found.path == self._file.path)

    def _wishes(self) -> list[Wish]:
        """A file of version 1 may hold a task, and another folder's is only a guess."""
        found = self._found
        if (
            self._start
            and found
            and found.prefix.version > 1
            and found.prefix.folder == self._file.folder
        ):
            return [Wish("prefix", found.path.stem, self._start)]
        return []

    def _advise(self) -> None:
        if (
            self._proxy.backend.info.lacks_slot_folder
            and self._start
            and not self._notes.read().was_advised
        ):
            self._notes.update(was_advised=True)
            tokens = self._start.fingerprint().chars // CHARS_PER_TOKEN
            self._remarks += f" {SLOT_FOLDER_ADVICE.format(tokens)}"

    @staticmethod
    def _request_of(prefix: Prefix) -> WireRequest:
        assert isinstance(prefix.request, WireRequest)
        return prefix.request

    def _warm_soon(self) -> None:
        if not (self._due or self._tracker.running):
            due = max(self._loop.time() + _ENTER_SECONDS, self._warmed_at + self._pause)
            self._due = self._loop.call_at(due, self.warm)

    def _count(self, metric: str, **labels: str) -> float:
        registry = self._proxy.backend.metrics.registry
        return registry.get_sample_value(f"earlyfill_{metric}", labels) or 0

    def _warming(self, sent: WireRequest | None) -> str:
        """Tell what has been done so far, for the case that no message gains by it."""
        start, box = self._expected, self._box
        if self._proxy.settings.chosen_mode == "off":
            return "warmed nothing, since the mode is off"
        if not start:
            return "warmed nothing, since it had no prefix for this program and engine"
        if not (
            self._count("extra_requests_total", kind="warm_up")
            or self._count("restored_tokens_total")
        ):
            refusal = box and box.session.state.refusal
            return f"warmed nothing, since {refusal or 'it had no time to'}"
        if box and box.session.state.has_failed:
            return f"warmed nothing, since {box.session.state.refusal}"
        if sent and start.fingerprint().chars_beyond(Fingerprint.of(sent)):
            return "warmed a prefix that had changed"
        if not (box and box.warmed_tokens):
            return "began to warm the prefix"
        return (
            "saved nothing, since the engine had the prefix already"
            if sent
            else "had the prefix ready"
        )


def _chat_of(request: WireRequest) -> int:
    """A subagent may be given the chat's own history, under other instructions."""
    return hash((conversation_of(request), "".join(system_texts(request))[:_OPENING_CHARS]))
