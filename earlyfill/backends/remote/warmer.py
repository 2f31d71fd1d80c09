"""One conversation's speculation on one replica: a request at a time, toward the newest text."""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from ...core.request import Chat, Message
from ...metrics import Metrics
from ...protocol import Status
from ...text import shared_length
from ..interface import Extent, Sampling
from .dialects.interface import Call
from .replica import ONE_TOKEN, Replica, SlotLease
from .request import Request
from .usage import UsageTracker

# A submit may wait for the warm-up in flight, so pieces are sized to take about this long.
_PIECE_SECONDS = 0.3
_PIECE_CHARS = 192, 16_384  # the least and the most
_SLOW_SECONDS = 10
_RETRY_SECONDS, _RETRIES = 0.5, 10  # for text that was refused, while the typist may yet send it
_CHARS_PER_TOKEN = 4


class WarmTarget(NamedTuple):
    chat: Chat
    extent: Extent
    draft: Sampling | None = None
    allowance: int = 0  # of the draft's tokens, the most that count against the budget


class Warmer:
    def __init__(
        self,
        replica: Replica,
        ledger: UsageTracker,
        call: Callable[[Chat, Sampling], Call],
        report: Callable[[Status], None],
        metrics: Metrics,
    ) -> None:
        self.replica, self.ledger = replica, ledger
        self.occupant = SlotLease(self._give_way)
        self.warmed: Chat = ()
        self.charged = 0
        self._call, self._report, self._metrics = call, report, metrics
        self._wish: WarmTarget | None = None
        self._draft: Request | None = None
        self._allowance = 0
        self._warm_up: Request | None = None
        self._working: asyncio.Task[None] | None = None
        self._is_closed = False  # whether `warmed` is there with its closing tokens
        self._piece_chars = _PIECE_CHARS[0]
        self._status = Status()
        replica.occupants.add(self.occupant)

    def want(self, wish: WarmTarget) -> None:
        self.occupant.seen = time.monotonic()
        if self._draft and self._draft.call.chat == wish.chat and self._draft.is_usable:
            return
        self._drop_draft()
        self._wish = wish
        if not self._working or self._working.done():
            self._working = asyncio.create_task(self._work())

    def take_draft(self, chat: Chat, sampling: Sampling) -> Request | None:
        """Ends speculation. A draft is kept only for exactly this prompt and sampling."""
        draft, self._wish = self._draft, None
        if draft and draft.is_usable and (draft.call.chat, draft.call.sampling) == (chat, sampling):
            self._draft = None
            return draft
        self._drop_draft()
        return None

    async def finish_warm_up(self) -> None:
        """A submit sent beside it would land on another slot, or compute the same text again."""
        if self._warm_up:
            await asyncio.wait([self._warm_up.task], timeout=_SLOW_SECONDS)
        self.stop()

    def stop(self) -> None:
        self._wish, self._status = None, Status()
        self._drop_draft()
        if self._warm_up:
            self._warm_up.abort()

    def start_over(self) -> None:
        """The text that was warmed has been submitted or withdrawn."""
        self.stop()
        self.warmed = ()

    def forget_unsent(self) -> None:
        self.start_over()
        self.occupant.seen = -math.inf  # so that someone else may have its slot at once
        self.ledger.forget_unsent()

    def leave(self) -> None:
        self.stop()
        self.replica.occupants.discard(self.occupant)

    def _give_way(self) -> None:
        if self.occupant.speculating:
            self._metrics.dropped_speculation.labels("submit").inc()
            self.stop()
        self.warmed = ()

    async def _work(self) -> None:
        retries = _RETRIES
        while wish := self._wish:
            if refusal := self._refusal():
                self._metrics.dropped_speculation.labels(refusal).inc()
                if not (retries := retries - 1):
                    return
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            text, known = wish.chat[-1].content, self._warm_chars(wish.chat)
            if len(text) - known > self._piece_chars:
                piece = text[: known + self._piece_chars]
                await self._warm(
                    (*wish.chat[:-1], Message("user", piece)), "words", is_full_piece=True
                )
                continue
            self._wish = None
            if wish.draft:
                await self._start_draft(wish.chat, wish.draft, wish.allowance)
            elif self._would_help(wish, len(text) - known):
                await self._warm(wish.chat, wish.extent, is_full_piece=False)

    def _refusal(self) -> str | None:
        if not self.replica.facts or self.replica.down or self.replica.backing_off:
            return "fault"
        return None if self.replica.has_room(self.occupant) else "load"

    def _warm_chars(self, chat: Chat) -> int:
        if self.warmed[:-1] != chat[:-1] or not self.warmed:
            return 0
        return shared_length(self.warmed[-1].content, chat[-1].content)

    def _would_help(self, wish: WarmTarget, new_chars: int) -> bool:
        block = self.replica.facts.block_tokens if self.replica.facts else 1
        if len(wish.chat) > 1 and self.warmed[:-1] != wish.chat[:-1]:
            return True  # the history or the system prompt may have left the engine's cache
        if block > 1:
            return new_chars >= block * _CHARS_PER_TOKEN
        step = self.replica.dialect.step_chars
        if wish.extent != "words" or not step:
            is_there = wish.chat == self.warmed and (self._is_closed or wish.extent != "turn")
            return not is_there and bool(wish.chat[-1].content.strip())
        return wish.chat[-1].content[-1:].isspace() and new_chars >= step

    async def _warm(self, chat: Chat, extent: Extent, is_full_piece: bool) -> None:
        started, self._warm_up = time.monotonic(), self._start(chat, ONE_TOKEN, extent)
        succeeded = await self._await(self._warm_up)
        self._warm_up, seconds = None, time.monotonic() - started
        if seconds > _SLOW_SECONDS:
            self.replica.backing_off.extend()
        if succeeded and is_full_piece:
            paced = int(self._piece_chars * min(4, _PIECE_SECONDS / seconds))
            self._piece_chars = min(max(paced, _PIECE_CHARS[0]), _PIECE_CHARS[1])

    async def _start_draft(self, chat: Chat, sampling: Sampling, allowance: int) -> None:
        self._draft, self._allowance = self._start(chat, sampling, "turn"), allowance
        await self._await(self._draft)

    def _start(self, chat: Chat, sampling: Sampling, extent: Extent) -> Request:
        self.replica.seat(self.occupant)
        self.occupant.speculating = True
        call = replace(self._call(chat, sampling), speculative=True, open_ended=extent != "turn")
        return Request(self.replica.dialect, call, self._show_draft)

    async def _await(self, request: Request) -> bool:
        await asyncio.wait([request.task])
        self.occupant.speculating = False
        if request.error:
            self._wish = None
            if not request.error.is_too_long:
                self.replica.backing_off.extend()
        elif request.end and (request is self._warm_up or request is self._draft):
            self.replica.backing_off.end()
            self.warmed = chat = request.call.chat
            self._is_closed = not request.end.left_open
            if request is self._warm_up:
                self.ledger.add_speculation(chat, request.end)
            early = (request.end.prompt_tokens or 0) - self.ledger.without_speculation(chat)
            self._show(prefilled_tokens=max(0, early), prefilled_chars=len(chat[-1].content))
        return request.end is not None

    def _show_draft(self) -> None:
        if draft := self._draft:
            self.warmed = draft.call.chat
            chars = len(self.warmed[-1].content)
            self._show(drafted_tokens=len(draft.pieces), prefilled_chars=chars)

    def _drop_draft(self) -> None:
        if draft := self._draft:
            self._draft = None
            draft.abort()
            if draft.end:
                self.ledger.add_speculation(draft.call.chat, draft.end)
            tokens = len(draft.pieces)
            self.ledger.add_drafted(tokens)
            self.charged += min(max(1, tokens), self._allowance)
            self._show(
                drafted_tokens=0, rolled_back_tokens=self._status.rolled_back_tokens + tokens
            )

    def _show(self, **figures: int) -> None:
        self._status = self._status.model_copy(update=figures)
        self._report(self._status)
