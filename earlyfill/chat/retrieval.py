"""A retrieval asks the context hook about a message while it is typed."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from asyncio_throttle.throttler import Throttler

from ..core import STALE_SECONDS
from ..errors import EarlyfillError
from .hooks import HookEvent, Hooks

log = logging.getLogger(__name__)

CALL_SECONDS = 0.25  # at least, between two calls
_MID_WORD_SECONDS = 0.2  # half a word is asked about only after this much quiet


class Retrieval:
    """It lasts for one message. `latest` is a guess to speculate on, and a reply uses `exact`."""

    def __init__(self, hooks: Hooks, answers_changed: Callable[[], None] = lambda: None) -> None:
        self.latest: str | None = None
        self._hooks, self._answers_changed = hooks, answers_changed
        self._changed: Callable[[], None] | None = None
        self._pace = Throttler(rate_limit=1, period=CALL_SECONDS)
        self._waiting: asyncio.Task[None] | None = None
        self._calls: list[tuple[HookEvent, asyncio.Task[str]]] = []  # the newest last
        self._expiries: dict[asyncio.Task[str], asyncio.TimerHandle] = {}

    def follow(self, event: HookEvent, changed: Callable[[], None]) -> None:
        """`changed` is called whenever `latest` has."""
        self.unfollow()
        self._changed = changed
        if event["text"].strip() and not self._call_for(event):
            self._waiting = asyncio.create_task(self._call_soon(event))

    async def exact(self, event: HookEvent) -> str:
        """Return the answer for just this text: at hand, on its way, or asked for now."""
        call = self._call_for(event)
        self.stop(sparing=call)
        try:
            return await (call or self._hooks.retrieve(event))
        except EarlyfillError as error:
            log.warning("The context hook failed: %r", error.__cause__)  # this text was sent
            raise

    def answers(self) -> list[tuple[HookEvent, str]]:
        """Return the answers that `exact` has at hand."""
        ended = ((event, call) for event, call in self._calls if call.done())
        return [(event, call.result()) for event, call in ended if not call.exception()]

    def unfollow(self) -> None:
        """Calls that are on their way go on."""
        self._changed = None
        if self._waiting:
            self._waiting.cancel()

    def stop(self, sparing: asyncio.Task[str] | None = None) -> None:
        self.unfollow()
        self._cancel_calls(sparing)

    def _call_for(self, event: HookEvent) -> asyncio.Task[str] | None:
        usable = (pair for pair in self._calls if not (pair[1].done() and pair[1].exception()))
        return next((call for asked, call in usable if asked == event), None)

    async def _call_soon(self, event: HookEvent) -> None:
        if event["text"][-1].isalnum():
            await asyncio.sleep(_MID_WORD_SECONDS)
        await self._pace.acquire()
        # The first call may finish though it is stale, or a slow hook would never get to answer.
        running = (call for _, call in self._calls if not call.done())
        self._cancel_calls(sparing=next(running, None) if self.latest is None else None)
        call = asyncio.create_task(self._hooks.retrieve(event))
        call.add_done_callback(self._receive)
        call.add_done_callback(lambda _: self._answers_changed())
        self._calls.append((event, call))
        self._answers_changed()
        self._expiries[call] = asyncio.get_running_loop().call_later(
            STALE_SECONDS, self._expire, call
        )

    def _expire(self, call: asyncio.Task[str]) -> None:
        del self._expiries[call]
        self._calls = [pair for pair in self._calls if pair[1] is not call]
        self._answers_changed()

    def _cancel_calls(self, sparing: asyncio.Task[str] | None) -> None:
        for _, call in self._calls:
            if call is not sparing:
                call.cancel()
                self._expiries.pop(call).cancel()
        self._calls = [pair for pair in self._calls if pair[1] is sparing]

    def _receive(self, call: asyncio.Task[str]) -> None:
        with suppress(asyncio.CancelledError, EarlyfillError):
            context = call.result()
            is_newest = self._calls and self._calls[-1][1] is call
            if context != self.latest and (is_newest or self.latest is None):
                self.latest = context
                if self._changed:
                    self._changed()
