"""A conversation keeps its cache between its requests, although no request names a conversation."""

import asyncio
from array import array
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple
from uuid import uuid4

from ..backends.interface import Owner
from ..core import Messages
from ..speculation.box import TextBox
from ..speculation.speculator import Speculator
from ..text import shared_length
from ..wire.interface import WireRequest

_IDLE_SECONDS = 600


class CachedChat(NamedTuple):
    """This is a text box, and a hash for each prefix of the messages that it last answered."""

    box: TextBox
    prefixes: Sequence[int] = ()


class IdleChats:
    """Each has a session in the backend: a cache, a slot or a replica. None holds unsent text."""

    def __init__(self, speculator: Speculator) -> None:
        self._speculator = speculator
        self._idle: dict[TextBox, tuple[CachedChat, asyncio.TimerHandle]] = {}  # the oldest first

    def take(self, request: WireRequest, is_sent: bool = True) -> CachedChat:
        """Return the chat that has the most of this request cached, or else a new one."""
        caller = request.key.caller
        wanted = _prefixes(caller, request.messages if is_sent else request.messages[:-1])
        related = [c for c, _ in self._idle.values() if wanted and c.prefixes[0] == wanted[0]]
        if not related:
            id = uuid4().hex
            owner = Owner(id, caller.hex() or id, "", is_stored=False, is_known=bool(caller))
            return CachedChat(self._speculator.open(owner))
        best = max(reversed(related), key=lambda chat: shared_length(chat.prefixes, wanted))
        self._idle.pop(best.box)[1].cancel()
        return best

    def give_back(self, chat: CachedChat, answered: WireRequest | None = None) -> None:
        if answered:
            chat = CachedChat(chat.box, _prefixes(answered.key.caller, answered.messages))
        if not chat.prefixes:
            chat.box.close()
            return
        chat.box.clear()
        expiry = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._close, chat.box)
        self._idle[chat.box] = chat, expiry
        if len(self._idle) > self._speculator.settings.max_channels:
            self._close(next(iter(self._idle)))

    def close(self) -> None:
        for box in list(self._idle):
            self._close(box)

    def _close(self, box: TextBox) -> None:
        self._idle.pop(box)[1].cancel()
        box.close()


def _prefixes(caller: bytes, messages: Messages) -> Sequence[int]:
    """They start at the first user's message, as a system prompt doesn't tell chats apart."""
    start = next((at for at, each in enumerate(messages) if each.role == "user"), len(messages))
    texts = (each.text for each in messages)
    hashes = accumulate(texts, lambda before, text: hash((before, text)), initial=hash(caller))
    return array("q", hashes)[start + 1 :]
