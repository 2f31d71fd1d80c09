"""A conversation keeps its cache between its requests, although no request names a conversation."""

import asyncio
from typing import NamedTuple
from uuid import uuid4

from ..backends.fingerprint import Fingerprint
from ..backends.interface import Owner, Prefix
from ..speculation.box import TextBox
from ..speculation.speculator import Speculator
from ..wire.interface import WireRequest
from .shapes import conversation_of, has_history

_IDLE_SECONDS = 600
_SPARE_SECONDS = 240  # a service keeps a cache for five minutes, so the start is then warmed again
_BLOCK_BYTES, _LEAST_BYTES = 32, 2**20  # the backend has a fingerprint of each chat too


class CachedChat(NamedTuple):
    """This is a text box, and the request that it last answered."""

    box: TextBox
    conversation: int = 0
    prompt: Fingerprint = Fingerprint()


class IdleChats:
    """Each has a session in the backend: a cache, a salt or a replica. None holds any text."""

    def __init__(self, speculator: Speculator) -> None:
        self._speculator, self._settings = speculator, speculator.settings
        self._idle: dict[TextBox, tuple[CachedChat, asyncio.TimerHandle]] = {}  # the oldest first
        self._spare: CachedChat | None = None
        self._is_salted, self.bytes = speculator.backend.info.salts_cache, 0

    def spare_for(self, start: Prefix) -> TextBox:
        """Return a box in which to warm this start. The next new chat that has it gets the box."""
        prompt = start.fingerprint()
        if self._spare and self._spare.prompt != prompt:
            self._close(self._spare.box)
        if not self._spare:
            self._spare = CachedChat(self._open(b""), prompt=prompt)
            self._keep(self._spare, _SPARE_SECONDS)
        return self._spare.box

    def take(self, request: WireRequest) -> CachedChat:
        """Return the chat that has the most of this request cached, or else a new one."""
        key, name, spare = request.key, _name_of(request), self._spare
        related = [each for each, _ in self._idle.values() if each.conversation == name]
        wanted = Fingerprint.of(request) if related or spare else Fingerprint()
        if self._is_salted and not key.caller:  # a stranger may begin with the same words
            related = [
                c for c in related if has_history(request) and not c.prompt.chars_beyond(wanted)
            ]
        may_be_new = not (related and has_history(request)) and not (key.caller and self._is_salted)
        if spare and may_be_new and not spare.prompt.chars_beyond(wanted):
            return CachedChat(self._remove(spare.box))
        if not related:
            return CachedChat(self._open(key.owner if key.caller else b""))
        best = max(reversed(related), key=lambda chat: chat.prompt.shared_chars(wanted))
        self._remove(best.box)
        return best

    def give_back(self, chat: CachedChat, answered: WireRequest | None = None) -> None:
        if answered:
            chat = CachedChat(chat.box, _name_of(answered), Fingerprint.of(answered))
        if not chat.conversation:
            chat.box.close()
            return
        chat.box.clear()
        # With its salt, a chat that names nobody would lose what the engine still has of it.
        self._keep(
            chat, self._settings.chat_memory_hours * 3600 if self._is_salted else _IDLE_SECONDS
        )
        most = max(self._settings.chat_memory // 4, _LEAST_BYTES)
        while len(self._idle) > self._settings.max_channels or self.bytes > most:
            self._close(next(iter(self._idle)))

    def close(self) -> None:
        for box in list(self._idle):
            self._close(box)

    def _open(self, caller: bytes) -> TextBox:
        id = uuid4().hex
        owner = Owner(id, caller.hex() or id, "", is_stored=False, is_known=bool(caller))
        return self._speculator.open(owner)

    def _keep(self, chat: CachedChat, seconds: float) -> None:
        self._idle[chat.box] = (
            chat,
            asyncio.get_running_loop().call_later(seconds, self._close, chat.box),
        )
        self.bytes += _BLOCK_BYTES * len(chat.prompt.ends)

    def _remove(self, box: TextBox) -> TextBox:
        chat, expiry = self._idle.pop(box)
        expiry.cancel()
        self.bytes -= _BLOCK_BYTES * len(chat.prompt.ends)
        self._spare = None if chat is self._spare else self._spare
        return box

    def _close(self, box: TextBox) -> None:
        self._remove(box).close()


def _name_of(request: WireRequest) -> int:
    return hash((request.key.scope, conversation_of(request)))
