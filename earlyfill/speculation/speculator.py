"""Works on a request before it is sent, and answers it when it is. The same for every backend."""

import asyncio
import secrets
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable
from dataclasses import replace

from ..backends.interface import Backend, Owner, Report
from ..core import Event, Finish, Mode, Progress, Request
from ..metrics import Metrics
from ..predictors.interface import Typing
from ..settings import Settings
from .draft import Draft
from .drafter import Drafter
from .planner import Fit, Planner
from .pool import DraftPool
from .quota import Quota
from .shared import Shared


async def _unchanged(request: Request) -> Request:
    return request


class Speculator:
    """For one text box. Call `update` at each edit, and then `commit` or `discard`.

    It owns all that is made from unsent text, here and in the backend. `fit` may shorten a request
    that is too long; it is called only for those that get worked on. `drafts_changed` is called
    whenever `draft_start` may have.
    """

    def __init__(
        self,
        backend: Backend,
        owner: Owner,
        settings: Settings,
        metrics: Metrics,
        report: Report = lambda _: None,
        shared: Shared | None = None,
        fit: Fit = _unchanged,
        drafts_changed: Callable[[], None] = lambda: None,
    ) -> None:
        self.session = backend.open(owner, self._show)
        self._info, self._settings, self._metrics = backend.info, settings, metrics
        self._report, self._shared, self._fit = report, shared or Shared(), fit
        self._drafts_changed = drafts_changed
        quota = Quota(settings.draft_requests, self._shared)
        self._pool = DraftPool(self.session, self._info, quota, metrics, self._show_drafts)
        self._send_delays: deque[float] = deque(maxlen=5)
        self._last_key: float | None = None  # of a message that is being drafted for
        self._planner: Planner | None = None
        self._reply: Draft | None = None
        self._progress = Progress()  # the backend's latest
        self._seed = secrets.randbits(64)

    def drafts(self) -> list[Request]:
        """The requests whose drafts a commit would adopt, the newest first."""
        return [draft.request for draft in self._pool.drafts if draft.control.is_held]

    def has_draft(self, request: Request) -> bool:
        return self._seeded(request) in self.drafts()

    def draft_start(self, request: Request) -> tuple[str, str]:
        """How the reasoning and the reply would begin if this were committed now, if known."""
        request = self._seeded(request)
        held = (each for each in self._pool.drafts if each.control.is_held)
        return next((each.start() for each in held if each.request == request), ("", ""))

    @property
    def has_prefilled(self) -> bool:
        """Whether any of the unsent message has reached the backend's cache."""
        return bool(self._progress.prefilled_tokens or self._progress.prefilled_chars)

    @property
    def was_drafted(self) -> bool:
        """Whether the backend began the running reply early. Known from its first event."""
        return bool(self._reply and self._reply.control.began_early)

    def declines(self) -> bool:
        """Whether an update would be ignored, since the backend is overloaded."""
        if is_overloaded := self.session.state.is_overloaded:
            self._metrics.dropped_speculation.labels("load").inc()
        return is_overloaded

    def update(self, request: Request, typing: Typing, mode: Mode) -> None:
        """This is what would be sent now. Returns at once, and never raises."""
        if mode == "off" or self.declines():
            return
        if not self._planner:
            delays = self._shared.timing.send_delays(
                self._send_delays, can_pause=self._info.can_pause
            )
            drafter = Drafter(self._pool, self._info, self._settings, self._shared, delays)
            drafts = mode == "draft" and drafter.is_allowed
            self._planner = Planner(
                self._pool, drafter if drafts else None, self._fit, self._metrics
            )
        if mode == "draft" and not typing.is_sent:
            self._last_key = typing.last_key
        self._planner.update(self._seeded(request), typing)

    def end_message(self, sent: str = "") -> None:
        """Start no more work, and let drafts for `sent` wait for `commit`. Resets the budget."""
        self._pool.stop_unless_for(sent)
        if self._planner:
            self._planner.stop()
        self._planner, self._progress = None, Progress()

    async def commit(
        self, request: Request, cancel: asyncio.Future[None] | None = None
    ) -> AsyncGenerator[Event]:
        """The reply, from its draft if there is one. Raises whatever the backend does.

        Resolving `cancel` ends it with a Finish. Closing the generator abandons it.
        """
        submitted_at, request = time.monotonic(), self._seeded(request)
        self.end_message()
        self._seed = secrets.randbits(64)  # so that a retry gives another reply
        adopted = await self._pool.adopt(request)
        self._count_message()
        self._reply = reply = adopted or Draft(self.session, request, None, self._show)
        reply.control.promote(request, submitted_at)
        if cancel:
            cancel.add_done_callback(lambda _: reply.control.cancel())
        try:
            async for event in reply.events():
                if isinstance(event, Finish):
                    self._time_engine(reply)
                    event = replace(event, usage=self._pool.cost.add_reply(event.usage, reply))
                yield event
        finally:
            reply.abort()
            if self._reply is reply:
                self._reply = None  # its request may be large

    def discard(self) -> None:
        """Drop the unsent text, with all that came of it. A committed reply goes on."""
        if self._planner:
            self._planner.forget()
        self._progress = Progress()
        self._pool.clear()
        self.session.forget_unsent()

    def close(self, erase: bool = False) -> None:
        """With `erase`, the backend also deletes what it has written to disk."""
        self.end_message()
        self.discard()
        if self._reply:  # at once, or it could still reach the backend after this
            self._reply.abort()
        self._pool.cost.close()
        self.session.close(erase)

    def _count_message(self) -> None:
        if self._last_key is not None:
            delay = asyncio.get_running_loop().time() - self._last_key
            self._shared.timing.add_send_delay(delay, self._send_delays)
            self._pool.quota.next_message()
            self._last_key = None

    def _time_engine(self, reply: Draft) -> None:
        """The first bytes of a relayed miss may hold no text, or all of it."""
        is_opaque = self._info.relays and reply.request.original and not reply.control.began_early
        if reply.control.pieces and not is_opaque:
            self._shared.timing.add_first_text(reply.control.first_piece_seconds)

    def _seeded(self, request: Request) -> Request:
        """One seed for all drafts of a message, so that drafting can't bend the distribution."""
        if request.sampling.seed is not None or not self._info.needs_seed:
            return request
        return replace(request, sampling=replace(request.sampling, seed=self._seed))

    def _show_drafts(self) -> None:
        if not self._info.can_pause:  # a backend that can pause reports its progress itself
            self._show()
        self._drafts_changed()

    def _show(self, progress: Progress | None = None) -> None:
        if not self._planner:
            return
        self._progress = progress or self._progress
        current = (each for each in self._pool.drafts if not each.expiry)
        draft = min(current, key=lambda each: each.guessed_chars, default=None)
        progress = self._pool.cost.with_drafts(self._progress, draft)
        chars = 0
        if self._planner.wanted:  # the backend counts any context and a guessed ending too
            request, typing = self._planner.wanted
            context = len(request.messages[-1].text) - len(typing.text)
            chars = min(max(0, (progress.prefilled_chars or 0) - context), len(typing.text))
        self._report(replace(progress, prefilled_chars=chars))
