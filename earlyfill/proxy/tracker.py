"""The tracker follows an application's chats, and asks for the prefix that is likely to come next.

A prefix holds no unsent text. It is a new chat's, or the next turn's of a chat that was answered.
"""

import asyncio
import math
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from ..backends.interface import Prefix
from ..core import Message
from ..errors import EarlyfillError
from ..slow_turns import SlowTurn
from ..speculation.box import TextBox
from ..speculation.speculator import Speculator
from ..wire.interface import WireRequest
from .channels import Channels
from .known_chats import LARGE_BYTES
from .prediction import Exchange, Prediction, Read, last_from
from .shapes import Shape, is_compaction, is_side, names_title
from .spellings import AppSpellings
from .starts import SharedStarts
from .titles import Race, TitleGate

_SIGN_SECONDS = 2  # between two warm-ups for a new chat, however many pages ask
_IDLE_SECONDS = 0.7  # side requests come one after another, and shouldn't meet a warm-up
_REWARM_SECONDS = 300  # after its reply, a chat is warmed again for at most this long
_COPIES = 4  # of a chat's request, with its reply and two predictions


@dataclass(eq=False)
class Exchanged:
    request: WireRequest
    reply: Message | None = field(default=None, kw_only=True)  # unless it came to no proper end
    prediction: Prediction | None = field(default=None, kw_only=True)  # of the next request

    @property
    def calls_tool(self) -> bool:
        return bool(self.reply and self.reply.calls_tool)


@dataclass(eq=False)
class Completion(Exchanged):
    box: TextBox
    arrived_at: float
    is_side: bool = False
    is_compaction: bool = False  # a side request whose reply will replace the newest chat's history
    is_held_out: bool = False
    races: list[Race] = field(default_factory=list)
    status: int = 0  # until an answer begins
    slow_turn: SlowTurn | None = None


class Watcher:
    """A watcher knows what stands behind the proxy: one program, or any number of clients."""

    race: Race | None = None  # for a message that no page reports

    def start(self) -> None:
        """The server has started."""

    def note_sign(self) -> None:
        """Someone is about to write, and has said no more than that."""

    def begin(self, completion: Completion) -> None:
        """A request has come."""

    def end(self, completion: Completion) -> None:
        """Its answer has ended."""

    async def make_way(self) -> None:
        """A side request is about to take the engine, and nothing else is running."""

    def lose_track(self) -> None:
        """A chat's request has passed unread, so warming an earlier one would cut it back."""


class ChatTracker:
    def __init__(self, speculator: Speculator, channels: Channels, read: Read) -> None:
        self._idle, self._holdout, self._read = channels.idle, channels.holdout, read
        self._backend, self._settings = speculator.backend, speculator.settings
        self._seconds = self._settings.chat_memory_hours * 3600
        self.gate, self.watcher = TitleGate(), Watcher()
        self.chats: deque[Shape] = deque(maxlen=4)
        self.running = 0
        self.starts = SharedStarts(self._seconds, self._settings.chat_memory // 4)
        self._signed_at = -math.inf
        self._newest: Completion | None = None  # of those that are no side requests
        self._before: Prediction | None = None  # which knows how the application stores a reply
        self._tasks: set[asyncio.Task[None]] = set()
        self._rewarming: asyncio.TimerHandle | None = None
        self._expiry: asyncio.TimerHandle | None = None

    @property
    def bytes(self) -> int:
        """Return the memory that it and the idle boxes take."""
        newest = self._newest.request.size * _COPIES if self._newest else 0
        return newest + self.starts.bytes + self._idle.bytes

    def warm_new_chat(self, origin: str) -> None:
        """Someone at this origin is about to write, and hasn't proved any chat to be theirs."""
        now, start = asyncio.get_running_loop().time(), self.starts.of(origin)
        if not start or now - self._signed_at < _SIGN_SECONDS or self._holdout.takes_next:
            return
        self._signed_at, info = now, self._backend.info
        # Each caller may have a cache of their own, or pay with a key of their own.
        if not (
            (info.salts_cache and start.names_callers) or (info.bills and start.has_credentials)
        ):
            with suppress(EarlyfillError):
                request, is_cut = start.request(self._read)
                self.warm(Prefix(request, is_awaited=True, is_guess=True, ends_in_system=is_cut))

    def warm_next_turn(self, chat: Completion, is_awaited: bool) -> TextBox | None:
        """Warm what follows this completion, and return the box that does so."""
        prefix = self.next_prefix(chat, is_awaited)
        return prefix and self.warm(prefix, chat.box)

    def next_prefix(self, chat: Exchanged, is_awaited: bool) -> Prefix | None:
        request, at = chat.request, last_from("user", chat.request)
        with suppress(EarlyfillError):  # the next request can't be sent early
            if chat.reply and not chat.calls_tool and at is not None:
                exchange = Exchange(request.messages[at].text, request, chat.reply)
                chat.prediction = chat.prediction or Prediction(
                    exchange, self._before, AppSpellings(), self._read
                )
                if chat.prediction.hint(""):  # else the application changes its prefix each time
                    return Prefix(chat.prediction.next_request, is_awaited)
            elif is_awaited:  # the person has broken the turn off, or will let it go on
                wire, turns = request.wire, request.wire.turns(request.body)
                body = wire.with_turns(request.body, [*turns, wire.blank_turn()])
                following = self._read(wire, body, request.envelope, request.size)
                return Prefix(following, is_awaited)
        return None

    def warm(self, prefix: Prefix, box: TextBox | None = None) -> TextBox:
        """Warm a prefix in its chat's box, or else in one that the next new chat will get."""
        box = box if box and not box.is_closed else self._idle.spare_for(prefix)
        self._tasks.add(task := asyncio.create_task(box.warm(prefix)))
        task.add_done_callback(self._tasks.discard)
        return box

    def begin(self, completion: Completion, races: Iterable[Race], is_typed: bool) -> None:
        """A request that was hinted or typed on a page is a message, whatever it looks like."""
        request = completion.request
        self._count_running(1)
        if self._settings.chosen_mode != "off":
            last = self.chats[-1] if self.chats and not is_typed else None
            completion.is_compaction = bool(
                last and is_compaction(request, last, bool(self.watcher.race))
            )
            completion.is_side = completion.is_compaction or (
                not is_typed and is_side(request, self.chats)
            )
            completion.races = [*races]
            is_title = names_title(request) and not completion.is_compaction
            if self.watcher.race and (is_title or not completion.is_side):
                completion.races.append(self.watcher.race)
            if not completion.is_side:
                shape = Shape.of(request)  # one program may name a new caller for each title
                self.chats.append(shape._replace(caller=b"") if self.watcher.race else shape)
                self._before = self._newest.prediction if self._newest else None
                self._newest = completion
        for race in completion.races:
            self.gate.begin(race, completion.is_side)
        self.watcher.begin(completion)

    async def hold(self, completion: Completion, hang_up: asyncio.Future[None]) -> None:
        """Keep a side request back until the message that it comes with has had its turn."""
        has_cache_to_keep = len(self.chats) > 0 and not completion.is_held_out
        # With more slots a title displaces nothing, but its prompt still takes the processor.
        info = self._backend.info
        is_in_way = info.has_one_slot or (info.has_slots and self.watcher.race)
        if completion.is_side and has_cache_to_keep and is_in_way:
            for race in completion.races:
                await self.gate.hold(race, names_title(completion.request), hang_up)
            if self.running == 1 and not (hang_up.done() or completion.is_compaction):
                await self.watcher.make_way()

    def end(self, completion: Completion, origin: str | None) -> None:
        """Once the engine is idle, the newest chat's next turn is warmed, in that chat's box."""
        for race in completion.races:
            self.gate.end(race, completion.is_side, completion.calls_tool)
        if completion.reply and (completion is self._newest or (origin and not completion.is_side)):
            self.starts.learn(completion.request, origin)
        if completion is self._newest:
            largest = min(LARGE_BYTES, self._settings.chat_memory // (2 * _COPIES))
            # A service bills a warm-up, so it gets none that nobody has given a sign for.
            if (
                not completion.reply
                or completion.request.size > largest
                or self._backend.info.bills
            ):
                self._newest = self._before = None
            if self._expiry:
                self._expiry.cancel()
            seconds = min(_REWARM_SECONDS, self._seconds)
            self._expiry = asyncio.get_running_loop().call_later(seconds, self._forget)
        if completion.is_compaction and completion.reply:
            self._newest = self._before = None
        self._count_running(-1)
        self.watcher.end(completion)

    @contextmanager
    def displacing(self, may_be_chat: bool) -> Iterator[None]:
        """Mark a request that takes a slot unread. If it is a chat's, that has moved on."""
        self._count_running(1)
        if may_be_chat:
            self._newest = self._before = None
            self.watcher.lose_track()
        try:
            yield
        finally:
            self._count_running(-1)

    def rewarm(self, is_awaited: bool = False) -> TextBox | None:
        """Warm the newest chat's next turn, if that chat is recent."""
        if self._newest and not self._newest.is_held_out:
            return self.warm_next_turn(self._newest, is_awaited)
        return None

    async def settled(self, box: TextBox | None) -> None:
        """Wait until this box has ended the warm-up that it has just been given."""
        await asyncio.gather(*self._tasks)
        if box:
            await box.session.settled()

    def close(self) -> None:
        self.starts.clear()
        for each in filter(None, (*self._tasks, self._rewarming, self._expiry)):
            each.cancel()

    def _count_running(self, added: int) -> None:
        self.running += added
        if self._rewarming:
            self._rewarming.cancel()
        if self._newest and not self.running:
            self._rewarming = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self.rewarm)

    def _forget(self) -> None:
        if self._newest and self._newest.reply:  # else it is still running
            self._newest = None
        self._before = None
        self.chats = deque((each._replace(asked="") for each in self.chats), self.chats.maxlen)
