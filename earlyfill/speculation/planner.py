"""Follows one message as it is typed, and starts the work for its newest text."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from asyncio_throttle.throttler import Throttler

from ..core import Request
from ..errors import EarlyfillError
from ..metrics import Metrics
from ..predictors.interface import Typing
from .drafter import Drafter, wait_for_silence
from .load import CROWDED, CROWDED_CHARS, crowded_silence
from .policy import prefill_until
from .pool import DraftPool

log = logging.getLogger(__name__)

# Faster keys are coalesced. A short burst passes at once, since the last key often ends one.
PACE_UPDATES, PACE_SECONDS = 4, 0.25
SETTLE_SECONDS = 0.5  # after this much quiet, the word being typed is prefilled too
_LOAD_CHECKS = 6

Fit: TypeAlias = Callable[[Request], Awaitable[Request]]


class Planner:
    """Lasts for one message. With no drafter, it only prefills."""

    def __init__(
        self, pool: DraftPool, drafter: Drafter | None, fit: Fit, metrics: Metrics
    ) -> None:
        self.wanted: tuple[Request, Typing] | None = None
        self._pool, self._session, self._metrics = pool, pool.session, metrics
        self._drafter, self._fit = drafter, fit
        self._handed_over = 0  # the length of the text that the backend last saw, under load
        self._edited = asyncio.Event()
        self._following = asyncio.create_task(self._follow())
        self._working: asyncio.Task[None] | None = None

    def update(self, request: Request, typing: Typing) -> None:
        if self.wanted != (request, typing):
            self.wanted = request, typing
            self._edited.set()

    def forget(self) -> None:
        """Drop the text. What it cost stays spent."""
        self.wanted = None
        self._stop_working()

    def stop(self) -> None:
        self._following.cancel()
        self.forget()

    def _stop_working(self) -> None:
        if self._working:
            self._working.cancel()
            self._working = None  # a cancelled task keeps its arguments

    async def _follow(self) -> None:
        pace = Throttler(rate_limit=PACE_UPDATES, period=PACE_SECONDS)
        while await self._edited.wait():
            await pace.acquire()
            self._edited.clear()
            if self._drafter:
                self._drafter.budget.keys += 1
            self._stop_working()  # no sooner, or a flood of keys would let no work finish
            if self.wanted:  # read only now, so that it is the newest
                self._pool.follow(self.wanted[0])
                self._working = asyncio.create_task(self._try(*self.wanted))

    async def _try(self, request: Request, typing: Typing) -> None:
        try:
            await self._work_on(request, typing)
        except EarlyfillError:
            pass  # if it still applies at the submit, the user hears of it then
        except Exception as error:
            log.error("Speculation failed: %s", type(error).__name__)  # its text may be unsent

    async def _work_on(self, request: Request, typing: Typing) -> None:
        if self._session.state.load > CROWDED:
            await self._work_sparingly(request, typing)
            if not await self._load_eases():
                return
        request = await self._fit(request)
        if self._drafter and typing.text.strip() and self._drafter.can_afford_more:
            await self._drafter.work_on(request, typing)
        elif not self._drafter or self._drafter.is_worth_prefilling(request, typing):
            await self._prefill(request, typing)

    async def _work_sparingly(self, request: Request, typing: Typing) -> None:
        """Most keys cost nothing, not even tokenising, and a draft stops at its first text."""
        self._metrics.dropped_speculation.labels("load").inc()
        silence, length = crowded_silence(typing), len(request.messages[-1].text)
        if silence and abs(length - self._handed_over) >= CROWDED_CHARS:
            await self._session.prefill(await self._fit(request), "words")
            self._handed_over = length
        await wait_for_silence(typing, silence)
        request, self._handed_over = await self._fit(request), length
        passes = self._drafter.passes_left(with_reserve=True) if self._drafter else 0
        if typing.text.strip() and not typing.text.endswith(" ") and passes > 0:
            await self._pool.extend(request, "", 1, passes)
        else:
            await self._session.prefill(request, prefill_until(typing.text))

    async def _load_eases(self) -> bool:
        """The load is an average, and may be from work that has ended."""
        for _ in range(_LOAD_CHECKS):
            await asyncio.sleep(SETTLE_SECONDS)
            if self._session.state.load <= CROWDED:
                return True
        return False

    async def _prefill(self, request: Request, typing: Typing) -> None:
        until = prefill_until(typing.text)
        await self._session.prefill(request, until)
        if until == "words":
            await asyncio.sleep(SETTLE_SECONDS)
            await self._session.prefill(request, "text")
