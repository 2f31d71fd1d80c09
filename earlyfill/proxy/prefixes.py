"""This module warms prefixes, which hold no unsent text: a new chat's, and a chat's next turn."""

import asyncio
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from ..backends.interface import Prefix
from ..core import Message
from ..errors import EarlyfillError
from ..speculation.box import TextBox
from ..speculation.speculator import Speculator
from ..wire.interface import WireRequest
from .channels import Channels
from .known_chats import LARGE_BYTES
from .prediction import Exchange, Prediction, Read, last_from
from .side_requests import SideRequests
from .spellings import AppSpellings
from .starts import SharedStarts

_SIGN_SECONDS = 2  # between two warm-ups for a new chat, however many pages ask
_IDLE_SECONDS = 0.7  # side requests come one after another, and shouldn't meet a warm-up
_REWARM_SECONDS = 300  # after its reply, a chat is warmed again for at most this long


@dataclass(eq=False)
class Completion:
    request: WireRequest
    box: TextBox
    is_side: bool
    is_held_out: bool = False
    reply: Message | None = None
    prediction: Prediction | None = None  # of the chat's next request


class Prefixes:
    def __init__(self, speculator: Speculator, channels: Channels, read: Read) -> None:
        self._idle, self._holdout = channels.idle, channels.holdout
        self._read, info = read, speculator.backend.info
        self._bills, self._salts_cache = info.bills, info.salts_cache
        self._seconds = speculator.settings.chat_memory_hours * 3600
        self._side_requests, self._starts = SideRequests(), SharedStarts(self._seconds)
        self._signed_at, self._running = -math.inf, 0
        self._newest: Completion | None = None  # of those that are no side requests
        self._before: Prediction | None = None  # which knows how the application stores a reply
        self._tasks: set[asyncio.Task[None]] = set()
        self._rewarming: asyncio.TimerHandle | None = None
        self._expiry: asyncio.TimerHandle | None = None

    def warm_new_chat(self, origin: str) -> None:
        """Someone at this origin is about to write, and hasn't proved any chat to be theirs."""
        now, start = asyncio.get_running_loop().time(), self._starts.of(origin)
        if not start or now - self._signed_at < _SIGN_SECONDS or self._holdout.takes_next:
            return
        self._signed_at = now
        # Each caller may have a cache of their own, or pay with a key of their own.
        if not (
            (self._salts_cache and start.names_callers) or (self._bills and start.has_credentials)
        ):
            with suppress(EarlyfillError):
                request, is_cut = start.request(self._read)
                prefix = Prefix(request, is_new_chat=True, ends_in_system=is_cut)
                self._warm(self._idle.spare_for(request), prefix)

    def warm_for_terminal(self, request: WireRequest, box: TextBox | None) -> TextBox:
        """Warm a request's prefix in its chat's box, or else in a spare. Return the box."""
        box = box if box and not box.is_closed else self._idle.spare_for(request)
        self._warm(box, Prefix(request, is_for_terminal=True))
        return box

    def begin(self, request: WireRequest, box: TextBox, is_side: bool | None) -> Completion:
        """If the caller can't tell whether it `is_side`, the chats before it decide."""
        self._count_running(1)
        is_side = self._side_requests.is_side(request) if is_side is None else is_side
        completion = Completion(request, box, is_side)
        if not completion.is_side:
            self._before = self._newest.prediction if self._newest else None
            self._newest = completion
        return completion

    def end(self, completion: Completion, reply: Message | None, origin: str | None) -> None:
        """Once the engine is idle, the newest chat's next turn is warmed, in that chat's box."""
        self._count_running(-1)
        loop, completion.reply = asyncio.get_running_loop(), reply
        if reply and (completion is self._newest or (origin and not completion.is_side)):
            self._starts.learn(completion.request, origin)
        if completion is self._newest:
            # A service bills a warm-up, so it gets none that nobody has given a sign for.
            if not reply or completion.request.size > LARGE_BYTES or self._bills:
                self._newest = None
            if self._expiry:
                self._expiry.cancel()
            seconds = min(_REWARM_SECONDS, self._seconds)
            self._expiry = loop.call_later(seconds, self._forget)

    @contextmanager
    def displacing(self) -> Iterator[None]:
        """Mark a request that is no completion, but takes a slot as a side request does."""
        self._count_running(1)
        try:
            yield
        finally:
            self._count_running(-1)

    def close(self) -> None:
        self._starts.clear()
        for each in (*self._tasks, self._rewarming, self._expiry):
            if each:
                each.cancel()

    def _count_running(self, added: int) -> None:
        self._running += added
        if self._rewarming:
            self._rewarming.cancel()
        if not self._running:
            self._rewarming = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._rewarm)

    def _forget(self) -> None:
        if self._newest and self._newest.reply:  # else it is still running
            self._newest = None
        self._before = None
        self._side_requests.forget_text()

    def _rewarm(self) -> None:
        if not ((chat := self._newest) and chat.reply) or chat.is_held_out:
            return
        at = last_from("user", chat.request)
        if at is None or chat.reply.calls_tool:
            return
        with suppress(EarlyfillError):  # the next request can't be sent early
            exchange = Exchange(chat.request.messages[at].text, chat.request, chat.reply)
            chat.prediction = chat.prediction or Prediction(
                exchange, self._before, AppSpellings(), self._read
            )
            self._warm(chat.box, Prefix(chat.prediction.next_request))

    def _warm(self, box: TextBox, prefix: Prefix) -> None:
        self._tasks.add(task := asyncio.create_task(box.warm(prefix)))
        task.add_done_callback(self._tasks.discard)
