"""The planner follows a message as it is typed, and starts the work for its newest text."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from asyncio_throttle.throttler import Throttler

from ..backends.interface import PrefillUntil
from ..core import Messages, Mode, Request
from ..errors import EarlyfillError
from ..predictors.features import Context
from ..predictors.fitted import default_predictor
from ..predictors.interface import Ending, Predictor, Typing
from ..predictors.marks import ends_sentence
from ..settings import Settings
from .drafts import Drafts
from .policy import Plan

log = logging.getLogger(__name__)

# Faster keys are coalesced. A short burst passes at once, since the last key often ends one.
PACE_UPDATES, PACE_SECONDS = 4, 0.25
_SETTLE_SECONDS = 0.5  # after this much quiet, the word being typed is prefilled too
_CROWDED = 0.5  # the load from other users at which speculation is cut to what pays best
_CROWDED_CHARS = 24  # then, text is prefilled in pieces of this size
_LOAD_CHECKS = 6
_BUSY_GAPS, _BUSY_SECONDS = 2.5, 0.8  # the pause that is waited for on a busy event loop
_ANY_TEXT = Ending("", 0.002)  # so that a long pause is drafted, however the text looks


class Wanted(NamedTuple):
    """This is the request that a submit would make now, and how it came about."""

    request: Request
    typing: Typing
    mode: Mode


class Planner:
    def __init__(
        self,
        drafts: Drafts,
        settings: Settings,
        predictor: Predictor | None,
        fit: Callable[[Request], Awaitable[Request]],
    ) -> None:
        self.wanted: Wanted | None = None
        self._drafts, self._session, self._account = drafts, drafts.session, drafts.account
        self._guesses, self._predictor, self._fit = settings.guess_endings, predictor, fit
        self._pace = Throttler(rate_limit=PACE_UPDATES, period=PACE_SECONDS)
        self._context: tuple[Messages, Context] = (), Context()  # kept while the history stays
        self._handed_over = 0  # the length of the text that the backend last saw, under load
        self._pausing: asyncio.TimerHandle | None = None
        self._waiting: asyncio.Task[None] | None = None
        self._working: asyncio.Task[None] | None = None

    def update(self, wanted: Wanted, is_busy: bool) -> None:
        """On a busy event loop, most keys cost only a timer, and work starts at a pause."""
        if self.wanted and wanted.typing == self.wanted.typing and wanted == self.wanted:
            return
        self.wanted, typing = wanted, wanted.typing
        if self._pausing:
            self._pausing.cancel()
        if not is_busy or typing.is_sent or ends_sentence(typing.text) or self._drafts.held():
            self.resume()
            return
        self._stop_working()
        pause = min(_BUSY_GAPS * typing.gap, _BUSY_SECONDS)
        self._pausing = asyncio.get_running_loop().call_later(pause, self.resume)

    def stop(self) -> None:
        self._stop_working()
        self.wanted, self._context, self._handed_over = None, ((), Context()), 0

    def resume(self) -> None:
        """Work on the wanted request, also if work on it has been refused or displaced before."""
        self._waiting = self._waiting or asyncio.create_task(self._take_turn())

    def _stop_working(self) -> None:
        for each in (self._pausing, self._waiting, self._working):
            if each:
                each.cancel()
        self._pausing = self._waiting = self._working = None  # a cancelled task keeps its arguments

    async def _take_turn(self) -> None:
        await self._pace.acquire()
        if self._working:  # no sooner, or a flood of keys would let no work finish
            self._working.cancel()
        self._waiting, self._working = None, asyncio.current_task()
        assert self.wanted  # read only now, so that it is the newest
        self._account.count_key(self.wanted.typing)
        try:
            await self._work_on(self.wanted)
        except EarlyfillError:
            pass  # if it still applies at the submit, the user hears of it then
        except Exception as error:
            log.error("Speculation failed: %s", type(error).__name__)  # its text may be unsent

    async def _work_on(self, wanted: Wanted) -> None:
        if self._session.state.load > _CROWDED:
            await self._work_sparingly(wanted)
            if not await self._load_eases():
                return
        wanted = wanted._replace(request=await self._fit(wanted.request))
        self._drafts.follow(wanted.request)
        if self._may_draft(wanted):
            await self._draft(wanted)
        elif (until := _prefill_until(wanted.typing.text)) == "words":
            await self._prefill(wanted, until)
            await asyncio.sleep(_SETTLE_SECONDS)
            await self._prefill(wanted, "text")
        else:
            await self._prefill(wanted, until)

    async def _draft(self, wanted: Wanted) -> None:
        request, typing, _ = wanted
        endings, is_prefilled = await self._predict(request, typing)
        room = self._session.state.parallel_drafts
        allowed = (each for each in endings if self._guesses or not each.rest)
        plans = self._account.policy(typing).plans(allowed, room)
        firsts = (each.steps[0] for each in plans)
        starts_now = any(not each.silence and self._account.left(each.likely) for each in firsts)
        if not (is_prefilled or starts_now):  # a draft prefills its text too
            await self._prefill(wanted, _prefill_until(typing.text))
        turns = asyncio.Semaphore(room)
        working = [self._carry_out(each, wanted, turns) for each in plans]
        for error in await asyncio.gather(*working, return_exceptions=True):
            if isinstance(error, Exception):
                raise error

    async def _carry_out(self, plan: Plan, wanted: Wanted, turns: asyncio.Semaphore) -> None:
        for step in plan.steps:
            await _wait_for_silence(wanted.typing, step.silence)
            async with turns:
                if left := self._account.left(step.likely):
                    await self._drafts.extend(wanted.request, plan.rest, step.chars, left)

    async def _predict(self, request: Request, typing: Typing) -> tuple[list[Ending], bool]:
        """Return the endings, and whether the model was asked, which has prefilled the text."""
        if typing.is_sent:
            return [Ending("", 1)], False
        if self._predictor:
            return await self._predictor(request, typing), False
        # Asking takes up to two passes, and after a closing mark it would only delay the draft.
        may_ask = self._session.predictor and typing.text[-1].isalnum() and not typing.by_words
        if may_ask and self._session.predictor and self._account.left(likely=False) >= 2:
            return [*await self._session.predictor(request, typing), _ANY_TEXT], True
        if (history := request.messages[:-1]) != self._context[0]:
            self._context = history, Context.of(history)
        return [*default_predictor().endings(self._context[1], typing), _ANY_TEXT], False

    async def _work_sparingly(self, wanted: Wanted) -> None:
        """Most keys cost nothing, not even tokenising, and a draft stops at its first text."""
        self._drafts.metrics.dropped_speculation.labels("load").inc()
        request, typing, _ = wanted
        silence = 0 if ends_sentence(typing.text) else min(4 * typing.gap, 0.6)
        if silence and abs(len(request.last_text) - self._handed_over) >= _CROWDED_CHARS:
            await self._prefill(wanted._replace(request=await self._fit(request)), "words")
            self._handed_over = len(request.last_text)
        await _wait_for_silence(typing, silence)
        request, self._handed_over = await self._fit(request), len(request.last_text)
        if self._may_draft(wanted) and not typing.text.endswith(" "):
            await self._drafts.extend(request, "", 1, self._account.left(likely=True))
        else:
            await self._prefill(wanted._replace(request=request), _prefill_until(typing.text))

    async def _load_eases(self) -> bool:
        """The load is an average, and may be from work that has ended."""
        for _ in range(_LOAD_CHECKS):
            await asyncio.sleep(_SETTLE_SECONDS)
            if self._session.state.load <= _CROWDED:
                return True
        return False

    def _may_draft(self, wanted: Wanted) -> bool:
        has_text = bool(wanted.typing.text.strip())
        return wanted.mode == "draft" and has_text and self._account.left(likely=True) > 0

    async def _prefill(self, wanted: Wanted, until: PrefillUntil) -> None:
        pay = partial(self._account.pay_for_warm_up, drafts_follow=wanted.mode == "draft")
        await self._session.prefill(wanted.request, until, pay)


def _prefill_until(text: str) -> PrefillUntil:
    if ends_sentence(text):
        return "turn"
    return "words" if text[-1:].isalnum() or text[-1:].isspace() else "text"


async def _wait_for_silence(typing: Typing, seconds: float) -> None:
    if not typing.is_sent:  # else there is no later key to wait for
        await asyncio.sleep(typing.last_key + seconds - asyncio.get_running_loop().time())
