"""One reply from a backend, whose events are held until somebody reads them."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from itertools import groupby
from typing import Any

from ..backends.interface import Control, Session
from ..backends.parser import ReplyParser
from ..core import DRAFT_START_CHARS, Event, Piece, Reasoning, Request, Text


class Draft:
    """A reply that nobody drafted is one too, promoted before it begins."""

    def __init__(
        self,
        session: Session,
        request: Request,
        key: object,
        changed: Callable[[], None],
        guessed_chars: int = 0,
    ) -> None:
        self.request, self.key = request, key
        self.control = Control(self._receive)
        self.guessed_chars = guessed_chars  # at the end of its text, and not yet typed
        self.expiry: asyncio.TimerHandle | None = None  # while it waits for an edit to be undone
        self._changed = changed
        self._parser = ReplyParser(request.reply_prefix)
        self._held: list[Event] = []
        self._news = asyncio.Event()
        self._error: Exception | None = None
        self._generating = asyncio.create_task(self._generate(session))
        self._generating.add_done_callback(lambda _: self._news.set())

    async def events(self) -> AsyncIterator[Event]:
        """What is held, and then the rest as it comes. Raises the backend's error, if any."""
        while self._held or not self._generating.done():
            if not self._held:
                self._news.clear()
                await self._news.wait()
            held, self._held = self._held, []
            for event in _joined(held):
                yield event
        if self._error:
            raise self._error

    def start(self) -> tuple[str, str]:
        """The first of the reasoning that it holds, and of the reply."""
        reasoning, reply = (
            "".join(each.text for each in self._held if isinstance(each, kind))[:DRAFT_START_CHARS]
            for kind in (Reasoning, Text)
        )
        return reasoning, reply

    def keep(self) -> None:
        if self.expiry:
            self.expiry.cancel()
            self.expiry = None

    def abort(self) -> None:
        self.keep()
        self.control.cancel()
        self._generating.cancel()
        self._held.clear()

    async def _generate(self, session: Session) -> None:
        try:
            finish = await session.generate(self.request, self.control)
            self._held += [*self._parser.flush(), finish]
        except Exception as error:  # it may quote unsent text, so only a submit hears of it
            self._error = error
            self.control.cancel()
        if not self.control.submitted.done():  # it may have ended, failed or been given up
            self._changed()

    def _receive(self, piece: Piece) -> None:
        self._held += self._parser.push(piece)
        self._news.set()
        if self.control.is_held:
            self._changed()


def _joined(events: list[Any]) -> Iterator[Event]:
    """A held paragraph goes out as one event, and not as fifty."""
    for kind, run in groupby(events, type):
        if kind is Text or kind is Reasoning:
            yield kind("".join(each.text for each in run))
        else:
            yield from run
