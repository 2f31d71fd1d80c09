"""Follows the text box, and has the backend compute what the submit will probably need."""

import asyncio
import logging
from dataclasses import dataclass, replace

from asyncio_throttle.throttler import Throttler

from ..backends.interface import Ending, Sampling, Slot
from ..conversation.truncation import fitted
from ..core.request import Chat, Message
from ..errors import EarlyfillError
from ..metrics import Metrics
from .policy import (
    CROWDED,
    CROWDED_CHARS,
    Budget,
    Rhythm,
    chance_from_punctuation,
    crowded_silence,
    is_likely,
    plan_drafts,
    prefill_extent,
)

log = logging.getLogger(__name__)

# Faster keys are coalesced. A short burst passes at once, since the last key often ends one.
PACE_UPDATES, PACE_SECONDS = 4, 0.25
SETTLE_SECONDS = 0.5  # after this much quiet, the word being typed is prefilled too
_LOAD_CHECKS = 6


@dataclass(frozen=True)
class Box:
    """What a submit would ask for, if it came now."""

    chat: Chat
    sampling: Sampling
    text: str  # what was typed, which is the end of the chat


class Speculation:
    """The work done for one unsent message. With no budget, it only prefills."""

    def __init__(
        self, slot: Slot, rhythm: Rhythm, budget: float, guess_endings: bool, metrics: Metrics
    ) -> None:
        self._slot = slot
        self._rhythm = rhythm
        self._budget = Budget(budget)
        self._guess_endings = guess_endings
        self._metrics = metrics
        self._handed_over = 0  # the length of the text that the backend last saw, under load
        self._passes_before = slot.drafting_passes
        self._pace = Throttler(rate_limit=PACE_UPDATES, period=PACE_SECONDS)
        self._box: Box | None = None
        self._edited = asyncio.Event()
        self._following = asyncio.create_task(self._follow())
        self._working: asyncio.Task[None] | None = None

    def edit(self, box: Box) -> None:
        if box != self._box:
            self._box = box
            self._edited.set()

    def forget(self) -> None:
        """Drop the work so far. What it cost stays spent."""
        self._stop_working()
        self._slot.forget_unsent()

    def stop(self) -> None:
        self._following.cancel()
        self._stop_working()

    def _stop_working(self) -> None:
        if self._working:
            self._working.cancel()

    async def _follow(self) -> None:
        while await self._edited.wait():
            await self._pace.acquire()
            self._edited.clear()
            self._budget.keys += 1
            self._stop_working()  # no sooner, or a flood of keys would let no work finish
            assert self._box  # read only now, so that it is the newest
            self._working = asyncio.create_task(self._try(self._box))

    async def _try(self, box: Box) -> None:
        try:
            await self._work_on(box)
        except EarlyfillError:
            pass  # if it still applies at the submit, the user hears of it then
        except Exception as error:
            log.error("Speculation failed: %s", type(error).__name__)  # its text may be unsent

    async def _work_on(self, box: Box) -> None:
        if self._slot.load > CROWDED:
            await self._work_sparingly(box)
            if not await self._load_eases():
                return
        box = await self._fitted(box)
        if not (box.text.strip() and self._passes_left(with_reserve=True) > 0):
            await self._prefill(box)
            return
        endings = await self._forecast(box)
        for step in plan_drafts(box.text, endings, self._rhythm.gap, self._budget.passes_per_key):
            await self._await_silence(step.silence)
            if (passes := self._passes_left(with_reserve=step.likely)) > 0:
                chat = (*box.chat[:-1], Message("user", box.chat[-1].content + step.rest))
                await self._slot.draft(chat, box.sampling, chars=step.chars, passes=passes)

    async def _work_sparingly(self, box: Box) -> None:
        """Most keys cost nothing, not even tokenising, and a draft stops at its first text."""
        self._metrics.dropped_speculation.labels("load").inc()
        silence = crowded_silence(box.text, self._rhythm.gap)
        if silence and abs(len(box.chat[-1].content) - self._handed_over) >= CROWDED_CHARS:
            await self._slot.prefill((await self._fitted(box)).chat, "words")
            self._handed_over = len(box.chat[-1].content)
        await self._await_silence(silence)
        box, self._handed_over = await self._fitted(box), len(box.chat[-1].content)
        passes = self._passes_left(with_reserve=True)
        if box.text.strip() and not box.text.endswith(" ") and passes > 0:
            await self._slot.draft(box.chat, box.sampling, chars=1, passes=passes)
        else:
            await self._slot.prefill(box.chat, prefill_extent(box.text))

    async def _load_eases(self) -> bool:
        """The load is an average, and may be from work that has ended."""
        for _ in range(_LOAD_CHECKS):
            await asyncio.sleep(SETTLE_SECONDS)
            if self._slot.load <= CROWDED:
                return True
        return False

    async def _fitted(self, box: Box) -> Box:
        return replace(box, chat=await fitted(self._slot, box.chat, box.sampling, submitted=False))

    async def _await_silence(self, seconds: float) -> None:
        await asyncio.sleep(self._rhythm.last_key + seconds - asyncio.get_running_loop().time())

    async def _forecast(self, box: Box) -> list[Ending]:
        if is_likely(chance_from_punctuation(box.text)):
            return []  # asking the model would only delay the draft
        if self._passes_left(with_reserve=False) >= 2:  # the most that a forecast takes
            return await self._slot.forecast(box.chat, guess=self._guess_endings)
        await self._slot.prefill(box.chat, prefill_extent(box.text))
        return []

    async def _prefill(self, box: Box) -> None:
        extent = prefill_extent(box.text)
        await self._slot.prefill(box.chat, extent)
        if extent == "words":
            await asyncio.sleep(SETTLE_SECONDS)
            await self._slot.prefill(box.chat, "text")

    def _passes_left(self, *, with_reserve: bool) -> int:
        spent = self._slot.drafting_passes - self._passes_before
        return self._budget.left(spent, with_reserve=with_reserve)
