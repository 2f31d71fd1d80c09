"""A request for a title may come just before the message that it quotes, and evict its prefix."""

import asyncio
from contextlib import suppress
from typing import NamedTuple
from weakref import WeakKeyDictionary

from .known_chats import KnownChat
from .proof import Send
from .ties import Arrival

_HOLD_SECONDS = 2  # from the send


class _Race(NamedTuple):
    titles: list[KnownChat]
    has_message: asyncio.Event
    has_reply: asyncio.Event


class TitleGate:
    """It lets the message go first, unless the application waits for the title before that."""

    def __init__(self) -> None:
        self._races: WeakKeyDictionary[Send, _Race] = WeakKeyDictionary()
        self._overlap = True  # as the last title and its message did

    async def hold(self, title: Arrival) -> None:
        for send in title.senders.values():
            race = self._race(send)
            if send.is_all_of(title.chat.asked):
                continue  # it is the message itself
            race.titles.append(title.chat)
            is_due = asyncio.get_running_loop().time() < (deadline := send.at + _HOLD_SECONDS)
            if self._overlap and is_due:
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(deadline):
                        await race.has_reply.wait()
                self._overlap = race.has_message.is_set()

    def note_message(self, message: Arrival) -> None:
        for race in map(self._race, message.senders.values()):
            race.has_message.set()
            self._overlap |= any(each.is_running for each in race.titles)

    def note_reply(self, message: Arrival) -> None:
        for race in map(self._race, message.senders.values()):
            race.has_reply.set()

    def _race(self, send: Send) -> _Race:
        return self._races.setdefault(send, _Race([], asyncio.Event(), asyncio.Event()))
