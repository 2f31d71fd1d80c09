"""Keeps a conversation's cache between its requests, although no request names a conversation."""

import asyncio
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple
from uuid import uuid4

from ..backends.interface import Backend, Owner
from ..core import Message, Request, User
from ..metrics import Metrics
from ..settings import Settings
from ..speculation.shared import Shared
from ..speculation.speculator import Speculator
from ..text import shared_length

_IDLE_SECONDS = 600


class Held(NamedTuple):
    """A speculator, and a hash for each prefix of the messages that it last answered."""

    speculator: Speculator
    prefixes: Sequence[int] = ()


class IdleSpeculators:
    """Each has a session in the backend: a cache, a slot or a replica. None holds unsent text."""

    def __init__(
        self, backend: Backend, settings: Settings, metrics: Metrics, shared: Shared
    ) -> None:
        self._open = partial(Speculator, backend, settings=settings, metrics=metrics, shared=shared)
        self._settings = settings
        self._idle: dict[Speculator, tuple[Held, asyncio.TimerHandle]] = {}  # the oldest first

    def take(self, user: User | None, messages: Sequence[Message]) -> Held:
        """The one that has the most of these messages cached, or else a new one."""
        wanted = _prefixes(user, messages)
        related = [held for held, _ in self._idle.values() if held.prefixes[:1] == wanted[:1]]
        if not related:
            id = uuid4().hex
            owner = Owner(id, f"api:{user.id}" if user else id, "", is_stored=False)
            return Held(self._open(owner))
        best = max(reversed(related), key=lambda held: shared_length(held.prefixes, wanted))
        self._idle.pop(best.speculator)[1].cancel()
        return best

    def give_back(self, held: Held, answered: Request | None = None) -> None:
        if answered:
            held = Held(held.speculator, _prefixes(answered.user, answered.messages))
        if not held.prefixes:
            held.speculator.close()
            return
        held.speculator.end_message()
        held.speculator.discard()
        expiry = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._close, held.speculator)
        self._idle[held.speculator] = held, expiry
        if len(self._idle) > self._settings.max_channels:
            self._close(next(iter(self._idle)))

    def close(self) -> None:
        for speculator in list(self._idle):
            self._close(speculator)

    def _close(self, speculator: Speculator) -> None:
        self._idle.pop(speculator)[1].cancel()
        speculator.close()


def _prefixes(user: User | None, messages: Sequence[Message]) -> list[int]:
    """From the first user's message on: a system prompt alone doesn't tell conversations apart."""
    start = next((at for at, each in enumerate(messages) if each.role == "user"), len(messages))
    hashes = accumulate((each.text for each in messages), _chain, initial=hash(user))
    return list(hashes)[start + 1 :]


def _chain(before: int, text: str) -> int:
    return hash((before, text))
