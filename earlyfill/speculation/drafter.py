"""Asks how one message may end, and starts the drafts that the policy finds worth their cost."""

import asyncio

from ..backends.interface import BackendInfo
from ..core import Request
from ..predictors.fitted import default_predictor
from ..predictors.interface import Ending, Typing
from ..settings import Settings
from .policy import Budget, Outlook, Plan, prefill_until
from .pool import DraftPool
from .shared import Shared

_USUAL_BUDGET: float = Settings.model_fields["draft_budget"].default
_LINE_PRICE = 0.2  # at that budget, as a share of the wait
_BATCHED_WORTH = 0.4  # of the best guess's, which another in its batch slows a little
_MISSED_GAPS = 3  # of silence, after which a guessed key will hardly come
_CACHED_TOKENS = 1024  # hosted services cache no shorter prompt
_PASTED_CHARS = 256
_ANY_TEXT = Ending("", 0.002)  # so that a long pause is drafted, however the text looks


class Drafter:
    """Lasts for one message."""

    def __init__(
        self,
        pool: DraftPool,
        info: BackendInfo,
        settings: Settings,
        shared: Shared,
        send_delays: tuple[float, ...],
    ) -> None:
        self.budget = Budget(settings.draft_budget)
        self._pool, self._session, self._info = pool, pool.session, info
        self._settings, self._shared, self._send_delays = settings, shared, send_delays
        self._passes_before = self._session.state.passes

    @property
    def is_allowed(self) -> bool:
        settings = self._settings
        return settings.draft_budget > 0 and (self._info.can_pause or settings.draft_requests > 0)

    @property
    def can_afford_more(self) -> bool:
        return self.passes_left(with_reserve=True) > 0

    def passes_left(self, *, with_reserve: bool) -> int:
        """A backend that can't pause has a quota of requests instead."""
        if not self._info.can_pause:
            return int(self._pool.quota.balance)
        spent = self._session.state.passes - self._passes_before
        return self.budget.left(spent, with_reserve=with_reserve)

    def is_worth_prefilling(self, request: Request, typing: Typing) -> bool:
        if not self._info.bills_prefill:
            return True
        return len(typing.text) >= _PASTED_CHARS or request.estimated_tokens >= _CACHED_TOKENS

    async def work_on(self, request: Request, typing: Typing) -> None:
        endings, is_prefilled = await self._predict(request, typing)
        wanted = (each for each in endings if self._settings.guess_endings or not each.rest)
        plans, room = self._outlook(typing).plans(wanted), self._session.state.parallel_drafts
        if self._info.can_pause:
            least = _BATCHED_WORTH * max((each.worth for each in plans if each.rest), default=0)
            plans = [each for each in plans if not each.rest or each.worth >= least]
        else:  # one more would end a better one, so the text as typed waits until that is unlikely
            late = (
                each.delayed(_MISSED_GAPS * typing.gap) for each in plans[room:] if not each.rest
            )
            plans = [*plans[:room], *late]
        is_prefilled = is_prefilled or any(map(self._starts_now, plans))  # by that draft
        if not is_prefilled and self.is_worth_prefilling(request, typing):
            await self._session.prefill(request, prefill_until(typing.text))
        turns = asyncio.Semaphore(room)
        working = [self._carry_out(each, request, typing, turns) for each in plans]
        for error in await asyncio.gather(*working, return_exceptions=True):
            if isinstance(error, Exception):
                raise error

    async def _carry_out(
        self, plan: Plan, request: Request, typing: Typing, turns: asyncio.Semaphore
    ) -> None:
        for step in plan.steps:
            await wait_for_silence(typing, step.silence)
            async with turns:
                if (passes := self.passes_left(with_reserve=step.likely)) > 0:
                    await self._pool.extend(request, plan.rest, step.chars, passes)

    async def _predict(self, request: Request, typing: Typing) -> tuple[list[Ending], bool]:
        """Also tells whether the model was asked, which has prefilled the text."""
        if typing.is_sent:
            return [Ending("", 1)], False
        if self._shared.predictor:
            return await self._shared.predictor(request, typing), False
        # Asking takes up to two passes, and after a closing mark it would only delay the draft.
        may_ask = typing.text[-1].isalnum() and self.passes_left(with_reserve=False) >= 2
        if may_ask and self._session.predictor and not typing.by_words:
            return [*await self._session.predictor(request, typing), _ANY_TEXT], True
        return [*await default_predictor()(request, typing), _ANY_TEXT], False

    def _starts_now(self, plan: Plan) -> bool:
        step = plan.steps[0]
        return not step.silence and self.passes_left(with_reserve=step.likely) > 0

    def _outlook(self, typing: Typing) -> Outlook:
        if can_pause := self._info.can_pause:
            seconds, price = self._session.state.pass_seconds, _LINE_PRICE
        else:
            seconds, price = self._shared.timing.first_text_seconds, self._pool.quota.price
        price *= _USUAL_BUDGET / self._settings.draft_budget
        return Outlook(typing.gap, self._send_delays, seconds, can_pause, price)


async def wait_for_silence(typing: Typing, seconds: float) -> None:
    await asyncio.sleep(typing.last_key + seconds - asyncio.get_running_loop().time())
