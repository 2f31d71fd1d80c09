"""A conversation keeps its cache between its requests, although no request names a conversation."""

import asyncio
from array import array
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple
from uuid import uuid4

from ..backends.interface import Owner, Prefix
from ..core import Messages
from ..speculation.box import TextBox
from ..speculation.speculator import Speculator
from ..text import shared_length
from ..wire.interface import WireRequest

_IDLE_SECONDS = 600
_SPARE_SECONDS = 240  # a service keeps a cache for five minutes, so the start is then warmed again


class CachedChat(NamedTuple):
    """This is a text box, and a hash for each prefix of the messages that it last answered."""

    box: TextBox
    prefixes: Sequence[int] = ()


class _Spare(NamedTuple):
    box: TextBox
    start: WireRequest
    expiry: asyncio.TimerHandle


class IdleChats:
    """Each has a session in the backend: a cache, a slot or a replica. None holds unsent text."""

    def __init__(self, speculator: Speculator) -> None:
        self._speculator = speculator
        self._idle: dict[TextBox, tuple[CachedChat, asyncio.TimerHandle]] = {}  # the oldest first
        self._spare: _Spare | None = None

    def spare_for(self, start: WireRequest) -> TextBox:
        """Return a box in which to warm this start. The next new chat that has it gets the box."""
        if self._spare and self._spare.start != start:
            self._close_spare()
        if not self._spare:
            expiry = asyncio.get_running_loop().call_later(_SPARE_SECONDS, self._close_spare)
            self._spare = _Spare(self._open(b""), start, expiry)
        return self._spare.box

    def take(self, request: WireRequest, is_sent: bool = True) -> CachedChat:
        """Return the chat that has the most of this request cached, or else a new one."""
        key = request.key
        wanted = _prefixes(key.owner, request.messages if is_sent else request.messages[:-1])
        related = [c for c, _ in self._idle.values() if wanted and c.prefixes[0] == wanted[0]]
        is_first = not any(each.role == "assistant" for each in request.messages)
        if is_first and not key.caller and self._speculator.backend.info.salts_cache:
            related = []  # a stranger may begin with the same words, and must get another salt
        if (is_first or not related) and (box := self._take_spare(request)):
            return CachedChat(box)
        if not related:
            return CachedChat(self._open(key.owner if key.caller else b""))
        best = max(reversed(related), key=lambda chat: shared_length(chat.prefixes, wanted))
        self._idle.pop(best.box)[1].cancel()
        return best

    def give_back(self, chat: CachedChat, answered: WireRequest | None = None) -> None:
        if answered:
            chat = CachedChat(chat.box, _prefixes(answered.key.owner, answered.messages))
        if not chat.prefixes:
            chat.box.close()
            return
        chat.box.clear()
        expiry = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._close, chat.box)
        self._idle[chat.box] = chat, expiry
        if len(self._idle) > self._speculator.settings.max_channels:
            self._close(next(iter(self._idle)))

    def close(self) -> None:
        self._close_spare()
        for box in list(self._idle):
            self._close(box)

    def _open(self, caller: bytes) -> TextBox:
        id = uuid4().hex
        owner = Owner(id, caller.hex() or id, "", is_stored=False, is_known=bool(caller))
        return self._speculator.open(owner)

    def _take_spare(self, request: WireRequest) -> TextBox | None:
        is_apart = request.key.caller and self._speculator.backend.info.salts_cache
        if not (spare := self._spare) or is_apart or not Prefix(spare.start).starts(request):
            return None
        spare.expiry.cancel()
        self._spare = None
        return spare.box

    def _close_spare(self) -> None:
        if self._spare:
            self._spare.expiry.cancel()
            self._spare.box.close()
        self._spare = None

    def _close(self, box: TextBox) -> None:
        self._idle.pop(box)[1].cancel()
        box.close()


def _prefixes(owner: bytes, messages: Messages) -> Sequence[int]:
    """They start at the first user's message, as a system prompt doesn't tell chats apart."""
    start = next((at for at, each in enumerate(messages) if each.role == "user"), len(messages))
    texts = (each.text for each in messages)
    hashes = accumulate(texts, lambda before, text: hash((before, text)), initial=hash(owner))
    return array("q", hashes)[start + 1 :]
