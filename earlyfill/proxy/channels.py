"""The text boxes that have a hint, and which of them a completion comes from."""

import asyncio
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from ..backends.interface import Backend
from ..core import Mode, Request, User
from ..errors import EarlyfillError
from ..metrics import Metrics
from ..predictors.interface import Rhythm, Typing
from ..rate_limit import RateLimit
from ..settings import Settings
from ..speculation.shared import Shared
from ..speculation.speculator import Speculator
from .idle import Held, IdleSpeculators
from .meaning import BEFORE_THE_TEXT, first_difference

HINT_SECONDS = 50  # a hint that nothing follows is then dropped
HINT_BURST_SECONDS = 2
_TELLING_CHARS = 100  # two messages that start with this much of the same are one person's


class ChannelKey(NamedTuple):
    name: Hashable  # the header's value, or a typing socket
    user: User | None


@dataclass(eq=False)
class _Channel:
    key: ChannelKey
    held: Held
    request: Request
    rate: RateLimit
    rhythm: Rhythm = field(default_factory=Rhythm)
    expiry: asyncio.TimerHandle | None = None


class Match(NamedTuple):
    held: Held
    is_prefilled: bool
    difference: str  # why a draft may not be there, as a label of `misses_total`


class Channels:
    def __init__(
        self, backend: Backend, settings: Settings, metrics: Metrics, shared: Shared
    ) -> None:
        self._settings, self._idle = settings, IdleSpeculators(backend, settings, metrics, shared)
        self._open: dict[ChannelKey, _Channel] = {}
        metrics.channels.set_function(lambda: len(self._open))

    def admit(self, key: ChannelKey) -> None:
        """Call it before a hint is read. Raises EarlyfillError if the channel sends too many."""
        if key in self._open and not self._open[key].rate.allows():
            limit = self._settings.hints_per_second
            raise EarlyfillError("rate_limited", f"Send at most {limit} hints a second for a box.")

    def hint(self, name: Hashable, request: Request) -> None:
        """From an application. Raises EarlyfillError past a limit."""
        key, text = ChannelKey(name, request.user), request.messages[-1].text
        before = self._open[key].request.messages[-1].text if key in self._open else ""
        channel = self._channel(key, request)
        if text != before:
            now = asyncio.get_running_loop().time()
            channel.rhythm.key(now, len(text) - len(before))
        if before and not text:
            channel.held.speculator.discard()
        self._update(channel, request, channel.rhythm.typing(text), self._settings.mode)

    def predict(self, name: Hashable, request: Request, typing: Typing, mode: Mode) -> None:
        """From a typing socket. Raises EarlyfillError past a limit."""
        self._update(self._channel(ChannelKey(name, request.user), request), request, typing, mode)

    def drop(self, key: ChannelKey) -> None:
        if key in self._open:
            self._idle.give_back(self._remove(key))

    def drop_where(self, is_meant: Callable[[ChannelKey], bool]) -> None:
        for key in list(filter(is_meant, self._open)):
            self.drop(key)

    def take(self, name: Hashable, request: Request) -> Match:
        """The speculator that should answer a completion. A channel gives its own up just once."""
        key, channels = ChannelKey(name, request.user), list(self._open.values())
        ranks = {each: _rank(each, key, request) for each in channels}
        nearest = max(reversed(channels), key=ranks.__getitem__, default=None)
        if not nearest:
            return Match(self._idle.take(request.user, request.messages), False, "no_hint")
        difference = first_difference(nearest.request, request) or "not_drafted"
        if not ranks[nearest].is_its_own:
            return Match(self._idle.take(request.user, request.messages), False, difference)
        held = self._remove(nearest.key)
        is_prefilled = held.speculator.has_prefilled and difference not in BEFORE_THE_TEXT
        return Match(held, is_prefilled, difference)

    def give_back(self, speculator: Speculator, answered: Request) -> None:
        self._idle.give_back(Held(speculator), answered)

    def close(self) -> None:
        self.drop_where(lambda _: True)
        self._idle.close()

    def _channel(self, key: ChannelKey, request: Request) -> _Channel:
        history = request.messages[:-1]
        if channel := self._open.get(key):
            if _said(channel.request) != _said(request):  # another chat, whose cache is elsewhere
                self._idle.give_back(channel.held)
                channel.held, channel.request = self._idle.take(key.user, history), request
            return channel
        if len(self._open) >= self._settings.max_channels:
            raise EarlyfillError("rate_limited", "Too many boxes have a hint. Try again soon.")
        rate = RateLimit(self._settings.hints_per_second, HINT_BURST_SECONDS)
        self._open[key] = _Channel(key, self._idle.take(key.user, history), request, rate)
        return self._open[key]

    def _update(self, channel: _Channel, request: Request, typing: Typing, mode: Mode) -> None:
        if channel.expiry:
            channel.expiry.cancel()
        channel.request = request
        channel.expiry = asyncio.get_running_loop().call_later(HINT_SECONDS, self.drop, channel.key)
        channel.held.speculator.update(request, typing, mode)

    def _remove(self, key: ChannelKey) -> Held:
        channel = self._open.pop(key)
        if channel.expiry:
            channel.expiry.cancel()
        return channel.held


class _Rank(NamedTuple):
    """How sure it is that a completion comes from a channel. Earlier fields count for more."""

    is_its_own: bool
    has_draft: bool
    is_equal: bool
    is_named: bool
    shared_chars: int


def _rank(channel: _Channel, key: ChannelKey, sent: Request) -> _Rank:
    """Taking a stranger's channel would change no reply, but would cost them their draft."""
    hinted = channel.request
    assert hinted.original
    assert sent.original
    text, typed = sent.messages[-1].text, hinted.messages[-1].text
    start = typed.rstrip()[:_TELLING_CHARS]
    shared = len(start) if text.startswith(start) else 0
    if hinted.user != sent.user:
        return _Rank(False, False, False, False, shared)
    is_alike = hinted.original == sent.original
    has_draft = is_alike and channel.held.speculator.has_draft(sent)
    is_named = bool(key.name) and channel.key.name == key.name
    is_same_chat = hinted.original.messages[:-1] == sent.original.messages[:-1] and (
        shared > 0 or any(each.role == "user" for each in sent.messages[:-1])
    )
    is_another = bool(key.name and channel.key.name) and not is_named
    is_its_own = has_draft or is_named or (is_same_chat and not is_another)
    return _Rank(is_its_own, has_draft, is_alike and text == typed, is_named, shared)


def _said(request: Request) -> list[str]:
    return [each.text for each in request.messages[:-1] if each.role in ("user", "assistant")]
