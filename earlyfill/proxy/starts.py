"""This module learns what an application's chats share: the model, system prompt and tools."""

import asyncio
from collections import deque
from sys import getsizeof
from typing import NamedTuple

from pydantic_core import to_json

from ..text import parsed_size, shared_length
from ..wire.interface import Envelope, Json, Wire, WireRequest
from .envelopes import credentials_in
from .prediction import Read
from .shapes import system_texts

_KEPT_CHATS = 8
_KIN_CHARS = 64  # system prompts that share less are not one prompt with different endings
_JOINT = "\0"
_ORIGINS = 16


class _Instructions(NamedTuple):
    caller: bytes
    text: str  # the system messages, joined


class SharedStart:
    """It keeps a few system prompts, and the last request without its caller and its turns."""

    def __init__(self, wire: Wire) -> None:
        self._recent: deque[_Instructions] = deque(maxlen=_KEPT_CHATS)
        self._wire = wire
        self._body: Json = {}
        self._envelope, self.has_credentials, self.bytes = Envelope(), False, 0

    @property
    def names_callers(self) -> bool:
        return bool(self._recent[-1].caller)

    def learn(self, request: WireRequest) -> None:
        texts, wire = system_texts(request), request.wire
        text = _JOINT.join(texts)
        text = next((each.text for each in self._recent if each.text == text), text)  # one copy
        self._recent.append(_Instructions(request.key.caller, text))
        turns = [*wire.turns(request.body)[: len(texts)], wire.blank_turn()]
        # Any other header may be this caller's own, such as a key that would pay for it.
        versions = (each for each in request.envelope.keyed if each[0] in wire.version_headers)
        self._envelope = Envelope(tuple(versions))
        self.has_credentials = bool(credentials_in(request.envelope))
        self._wire, self._body = wire, wire.with_turns(wire.without_caller(request.body), turns)
        kept = {each.text for each in self._recent}
        self.bytes = parsed_size(to_json(self._body)) + sum(map(getsizeof, kept))

    def request(self, read: Read) -> tuple[WireRequest, bool]:
        """Return it as a request, and whether its system prompt is cut where that varies."""
        wire, text, chars = self._wire, self._recent[-1].text, self._shared_chars()
        shared = text[:chars].split(_JOINT)
        turns = [
            wire.with_text(*each) for each in zip(wire.turns(self._body)[:-1], shared, strict=False)
        ]
        body = wire.with_turns(self._body, [*turns, wire.blank_turn()])
        return read(wire, body, self._envelope, chars), chars < len(text)

    def _shared_chars(self) -> int:
        """A prompt that is like no other is a new one, unless other people have other prompts."""
        *earlier, (caller, text) = self._recent
        shared = [(each.caller, shared_length(text, each.text)) for each in earlier]
        kin = [chars for _, chars in shared if chars >= _KIN_CHARS]
        return min(kin or [chars for theirs, chars in shared if theirs != caller] or [len(text)])


class SharedStarts:
    """Each origin whose pages have sent a message has its own. Any other gets the latest chat's."""

    def __init__(self, seconds: float, most_bytes: int) -> None:
        self._seconds, self._most_bytes = seconds, most_bytes
        self._starts: dict[str | None, tuple[SharedStart, asyncio.TimerHandle]] = {}

    @property
    def bytes(self) -> int:
        return sum(start.bytes for start, _ in self._starts.values())

    def of(self, origin: str) -> SharedStart | None:
        found = self._starts.get(origin) or self._starts.get(None)
        return found[0] if found else None

    def learn(self, request: WireRequest, origin: str | None) -> None:
        if not request.wire.is_safe_early(request.body):
            return
        for each in {None, origin}:
            start = self._drop(each) or SharedStart(request.wire)
            start.learn(request)
            expiry = asyncio.get_running_loop().call_later(self._seconds, self._drop, each)
            self._starts[each] = start, expiry
        while len(self._starts) > _ORIGINS or self.bytes > self._most_bytes:
            self._drop(next(iter(self._starts)))

    def clear(self) -> None:
        for origin in list(self._starts):
            self._drop(origin)

    def _drop(self, origin: str | None) -> SharedStart | None:
        if origin not in self._starts:
            return None
        start, expiry = self._starts.pop(origin)
        expiry.cancel()
        return start
