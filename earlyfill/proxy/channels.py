"""A channel is a text box that has a hint. This module finds the one that a completion is from."""

import asyncio
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

from ..core import Mode
from ..errors import EarlyfillError
from ..limits import RateLimit
from ..speculation.speculator import Speculator
from ..wire.interface import WireRequest
from .holdout import Holdout
from .idle import CachedChat, IdleChats

HINT_SECONDS = 50  # a hint that nothing follows is then dropped
HINT_BURST_SECONDS = 2
KEPT_HINTS = 16  # all hints together may take the memory of so many of the largest
_LEAST_QUOTED, _SEARCHED_CHARS = 8, 2**14
_TELLING_CHARS = 100  # two messages that start with this much of the same are one person's

SYSTEM, HISTORY, LAST = "messages.system", "messages.history", "messages.last"
NO_HINT, NOT_DRAFTED = "no_hint", "not_drafted"
# These change the prompt before the last message, and so void what was prefilled.
BEFORE_THE_TEXT = ("user", "headers", "model", "tools", SYSTEM, HISTORY)


@dataclass(eq=False)
class Channel:
    name: Hashable  # the header's value, or a page
    chat: CachedChat
    request: WireRequest
    rate: RateLimit
    is_held_out: bool
    longest_text: int = 0  # the cache may still hold what was deleted from it
    stated_form: bytes = b""  # as an application's hint had it
    expiry: asyncio.TimerHandle | None = None


class Match(NamedTuple):
    chat: CachedChat
    channel: Channel | None  # if the completion is from one
    is_prefilled: bool
    difference: str  # why a draft may not be there, as a label of `misses_total`


class Channels:
    def __init__(self, speculator: Speculator) -> None:
        self._settings, self.idle = speculator.settings, IdleChats(speculator)
        self.holdout = Holdout(self._settings.holdout)
        self._by_owner: dict[bytes, dict[Hashable, Channel]] = {}
        self._count = self._bytes = 0
        speculator.backend.metrics.channels.set_function(lambda: self._count)

    def find(self, name: Hashable, owner: bytes) -> Channel | None:
        return self._by_owner.get(owner, {}).get(name)

    def hint(
        self, name: Hashable, request: WireRequest, typed: str, mode: Mode, is_sent: bool = False
    ) -> Channel:
        """Replace the hint of this name and owner. Past a limit, it raises EarlyfillError."""
        channel, settings = self.find(name, request.key.owner), self._settings
        added = _size(request) - (_size(channel.request) if channel else 0)
        is_full = not channel and self._count >= settings.max_channels
        if is_full or self._bytes + added > KEPT_HINTS * max(settings.max_hint_size, 2**24):
            raise EarlyfillError("rate_limited", "Too many boxes have a hint. Try again soon.")
        self._bytes += added
        if not channel:
            rate = RateLimit(settings.hints_per_second, HINT_BURST_SECONDS)
            chat = self.idle.take(request.with_last_text(""))
            channel = Channel(name, chat, request, rate, self.holdout.takes(request))
            self._by_owner.setdefault(request.key.owner, {})[name] = channel
            self._count += 1
        elif channel.request.key is not request.key and _said(channel.request) != _said(request):
            self.idle.give_back(channel.chat)  # it is another chat, whose cache is elsewhere
            channel.chat, channel.longest_text = self.idle.take(request.with_last_text("")), 0
            channel.is_held_out = self.holdout.takes(request)
        elif channel.request.last_text and not request.last_text:
            channel.chat.box.clear()
        if channel.expiry:
            channel.expiry.cancel()
        channel.expiry = asyncio.get_running_loop().call_later(HINT_SECONDS, self.drop, channel)
        channel.request = request
        channel.longest_text = max(channel.longest_text, len(request.last_text.rstrip()))
        if mode == "draft" and not request.wire.may_draft(request.body):
            mode = "prefill"
        channel.chat.box.follow(request, typed, "off" if channel.is_held_out else mode, is_sent)
        return channel

    def drop(self, channel: Channel | None) -> None:
        if channel:
            self.idle.give_back(self._remove(channel))

    def drop_where(self, is_meant: Callable[[Channel], bool]) -> None:
        for channel in [c for each in self._by_owner.values() for c in each.values()]:
            if is_meant(channel):
                self.drop(channel)

    def take(self, name: Hashable, sent: WireRequest) -> Match:
        """Return the box that should answer a completion. A channel gives its own up just once."""
        ranks = {c: _rank(c, name, sent) for c in self._by_owner.get(sent.key.owner, {}).values()}
        nearest = max(reversed(ranks), key=ranks.__getitem__, default=None)
        if not (nearest and ranks[nearest].is_its_own):
            # Only a hint whose text is in it may have been meant for it. Others are strangers'.
            hints = (c.request for each in self._by_owner.values() for c in each.values())
            alike = next((each for each in hints if _may_carry(sent, each.last_text)), None)
            return self._unhinted(sent, (alike and first_difference(alike, sent)) or NO_HINT)
        difference = first_difference(nearest.request, sent) or NOT_DRAFTED
        chat = self._remove(nearest)
        if not ranks[nearest].has_all_of_it:  # so its answer must tell nothing about the hint
            chat.box.clear()
        is_prefilled = chat.box.has_prefilled and difference not in BEFORE_THE_TEXT
        return Match(chat, nearest, is_prefilled, difference)

    def _unhinted(self, sent: WireRequest, difference: str) -> Match:
        chat = self.idle.take(sent)  # whose prefix may have been warmed
        return Match(chat, None, chat.box.has_prefilled, difference)

    def _remove(self, channel: Channel) -> CachedChat:
        owner = channel.request.key.owner
        del self._by_owner[owner][channel.name]
        if not self._by_owner[owner]:
            del self._by_owner[owner]
        self._count, self._bytes = self._count - 1, self._bytes - _size(channel.request)
        if channel.expiry:
            channel.expiry.cancel()
        return channel.chat


def _may_carry(sent: WireRequest, typed: str) -> bool:
    """An application may put passages or a template around the text."""
    is_telling = len(typed := typed.strip()) >= _LEAST_QUOTED
    return typed == sent.last_text.strip() or (
        is_telling and typed in sent.last_text[-_SEARCHED_CHARS:]
    )


def first_difference(hinted: WireRequest, sent: WireRequest) -> str | None:
    """Name the first thing that differs, in the order of the prompt. It is never a user's text."""
    ours, theirs = dict(hinted.key.fields), dict(sent.key.fields)
    differing = sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name))
    if hinted.key.caller != sent.key.caller:
        return "user"
    if hinted.key.scope != sent.key.scope:
        return "headers"
    if early := [name for name in ("model", "tools") if name in differing]:
        return early[0]
    before, after = hinted.key.turns, sent.key.turns
    if before[:-1] != after[:-1]:
        is_system = sent.messages[0].role in ("system", "developer") and before[:1] != after[:1]
        return SYSTEM if is_system else HISTORY
    if before != after or hinted.last_text != sent.last_text:
        return LAST
    return next((name if name in sent.wire.known_fields else "other" for name in differing), None)


class _Rank(NamedTuple):
    """This tells how sure it is that a completion is from a channel. Earlier fields count more."""

    is_its_own: bool
    has_all_of_it: bool
    has_draft: bool
    is_equal: bool
    is_named: bool
    shared_chars: int


def _rank(channel: Channel, name: Hashable, sent: WireRequest) -> _Rank:
    """Taking a stranger's channel would change no reply, but would cost them their draft."""
    hinted, text, typed = channel.request, sent.last_text, channel.request.last_text.rstrip()
    shared = min(len(typed), _TELLING_CHARS) * text.startswith(typed[:_TELLING_CHARS])
    is_named, is_another = bool(name) and channel.name == name, bool(name and channel.name)
    is_same_chat = hinted.key.turns[:-1] == sent.key.turns[:-1] and (
        shared > 0 or any(each.role == "user" for each in sent.messages[:-1])
    )
    is_same_text = bool(sent.key.caller) and text == hinted.last_text  # from the same person
    goes_on = hinted.key.turns == sent.key.turns and text.startswith(typed)
    has_draft = goes_on and channel.chat.box.draft_for(sent) is not None
    is_equal = goes_on and text.rstrip() == typed
    has_all = has_draft or is_equal or (goes_on and len(typed) == channel.longest_text)
    is_its_own = has_draft or is_named or ((is_same_chat or is_same_text) and not is_another)
    return _Rank(is_its_own, has_all, has_draft, is_equal, is_named, shared)


def _size(request: WireRequest) -> int:
    return request.size + len(request.last_text)  # which may be newer than its body


def _said(request: WireRequest) -> list[str]:
    return [each.text for each in request.messages[:-1] if each.role in ("user", "assistant")]
