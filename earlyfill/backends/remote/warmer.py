"""One conversation's early requests to one replica: warm-ups toward the newest text, and drafts."""

import asyncio
import hashlib
import time
from dataclasses import replace
from typing import NamedTuple

from ...core import Finish, Messages, Piece, Progress, Request
from ...metrics import Metrics
from ...settings import Settings
from ...text import shared_length
from ..interface import Control, Owner, PrefillUntil, Report
from .dialects.interface import Call, warm_up_for
from .errors import EngineError
from .pieces import cached_chars, history_piece
from .replica import Backoff, Replica
from .slots import SlotLease
from .usage import UsageTracker

# A submit may wait for the warm-up in flight, so pieces are sized to take about this long.
_PIECE_SECONDS = 0.3
_PIECE_CHARS = 192, 16_384  # the least and the most
_SLOW_SECONDS = 10
_RETRY_SECONDS, _RETRIES = 0.5, 10  # for text that was refused, while the typist may yet send it
_CHARS_PER_TOKEN = 4


class WarmTarget(NamedTuple):
    request: Request
    until: PrefillUntil
    draft: Control | None = None  # to be sent in place of the last warm-up


class Warmer:
    def __init__(
        self, replica: Replica, owner: Owner, report: Report, settings: Settings, metrics: Metrics
    ) -> None:
        self.replica, self.usage = replica, UsageTracker(replica, settings.system_prompt)
        self.lease = SlotLease(self._preempt)
        self.warmed: Messages = ()
        self.answered: Messages = ()  # cached with its reply, for as long as the slot is ours
        self._backing_off = Backoff()
        self._report, self._metrics = report, metrics
        self._context_tokens = settings.context_tokens
        self._salt = hashlib.sha256(owner.user.encode()).hexdigest()
        self._headers = {name: owner.conversation for name in [settings.affinity_header] if name}
        self._target: WarmTarget | None = None
        self._drafts: dict[Control, asyncio.Task[Finish]] = {}  # those sent, the oldest first
        self._warm_up: asyncio.Task[Finish] | None = None
        self._working: asyncio.Task[None] | None = None
        self._is_closed = False  # whether `warmed` is there with its closing tokens
        self._piece_chars = _PIECE_CHARS[0]
        replica.slots.leases.add(self.lease)

    def call(self, request: Request) -> Call:
        request = self._within_context(request)
        return Call(self.replica.model, request, self.lease.slot, self._salt, self._headers)

    def want(self, target: WarmTarget) -> None:
        self.lease.seen, waiting = time.monotonic(), self._target and self._target.draft
        if target.draft and self._sends_beside(target.request):
            self._send_draft(target.request, target.draft)
            return
        if target.draft or not (waiting and waiting.is_held):  # a draft warms its text too
            self._drop_target()
            self._target = target
        if target.draft and self._warm_up and self._is_unordered(target.request):
            self._warm_up.cancel()
        if not self._working or self._working.done():
            self._working = asyncio.create_task(self._work())

    def sent_as_draft(self, control: Control) -> asyncio.Task[Finish] | None:
        return self._drafts.get(control)

    def forget_draft(self, control: Control) -> None:
        self._drafts.pop(control, None)

    async def finish_warm_up(self) -> None:
        """A submit sent beside it would land on another slot, or compute the same text again."""
        self._target = None
        if self._warm_up:
            await asyncio.wait([self._warm_up], timeout=_SLOW_SECONDS)
        self.stop()

    def stop(self) -> None:
        for control in self._drafts:
            control.give_up()
        self._drop_target()
        if self._warm_up and not self._warm_up.cancelling():
            self._warm_up.cancel()

    def start_over(self) -> None:
        """The text that was warmed has been submitted or withdrawn."""
        self.stop()
        self.warmed = ()
        self._drafts = {each: sent for each, sent in self._drafts.items() if not sent.done()}

    def forget_unsent(self) -> None:
        self.start_over()
        self.lease.retire()
        self.usage.forget_unsent()

    def leave(self) -> None:
        self.stop()
        self.replica.slots.leases.discard(self.lease)

    def _within_context(self, request: Request) -> Request:
        """Lowers `max_tokens` by an estimate, where the engine wouldn't end the reply itself."""
        info, asked = self.replica.info, request.sampling.max_tokens
        shifted_at = info and self.replica.dialect.shifts_context and info.context_tokens
        context = min(filter(None, (self._context_tokens, shifted_at)), default=0)
        if not (asked and context):
            return request
        left = max(context - round(request.estimated_tokens), context // 16, 1)
        return replace(request, sampling=replace(request.sampling, max_tokens=min(asked, left)))

    def _sends_beside(self, request: Request) -> bool:
        """Whether a new draft goes out beside others. The oldest ends if there is no room."""
        running = [each for each, sent in self._drafts.items() if each.is_held and not sent.done()]
        room = self.replica.parallel_drafts(self.lease)
        for control in running[: max(0, len(running) + 1 - room)]:
            control.give_up()
        has_others = running or (self._target and self._target.draft)
        return room > 1 and bool(has_others) and not self._refusal(request)

    def _drop_target(self) -> None:
        if self._target and self._target.draft:
            self._target.draft.give_up()
        self._target = None

    def _preempt(self) -> None:
        if self.lease.speculating:
            self._metrics.dropped_speculation.labels("submit").inc()
            self.stop()
        self.warmed = self.answered = ()  # a finished draft needs no slot, and stays

    async def _work(self) -> None:
        retries = _RETRIES
        while (target := self._target) and (not target.draft or target.draft.is_held):
            if refusal := self._refusal(target.request):
                self._metrics.dropped_speculation.labels(refusal).inc()
                is_starting = not (self.replica.info or self.replica.down)  # or loading its model
                if not is_starting and not (retries := retries - 1):
                    self._drop_target()
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            request = target.request
            if piece := self._history_piece(request):
                await self._warm(piece, "words", is_full_piece=True)
                continue
            text, known = request.messages[-1].text, self._warm_chars(request.messages)
            if len(text) - known > self._piece_chars and not self._is_unordered(request):
                piece = request.with_last_text(text[: known + self._piece_chars])
                await self._warm(piece, "words", is_full_piece=True)
                continue
            self._target = None
            if target.draft:
                await asyncio.wait([self._send_draft(request, target.draft)])
            elif self._would_help(target, len(text) - known):
                await self._warm(request, target.until, is_full_piece=False)

    def _is_unordered(self, request: Request) -> bool:
        """Whether nothing waits for a warm-up, so that there is no need to keep it short."""
        return bool(request.original) and self.replica.dialect.is_service

    def _history_piece(self, request: Request) -> Request | None:
        """Not with tools, which some templates put last, and so would compute for every piece."""
        dialect, chat = self.replica.dialect, request.messages
        if not request.original or dialect.is_service or not dialect.cache_per_slot:
            return None
        if "tools" in dict(request.original.fields):
            return None
        known = max(cached_chars(chat, self.warmed), cached_chars(chat, self.answered, True))
        return history_piece(request, known, self._piece_chars)

    def _refusal(self, request: Request) -> str | None:
        replica = self.replica
        has_model = replica.model or request.original
        if not (replica.info and has_model) or replica.down:
            return "fault"
        if replica.backing_off or self._backing_off:
            return "fault"
        if replica.slots.has_room(self.lease):
            return None
        replica.warn_of_slots()
        return "load"

    def _warm_chars(self, chat: Messages) -> int:
        if self.warmed[:-1] != chat[:-1] or not self.warmed:
            return 0
        return shared_length(self.warmed[-1].text, chat[-1].text)

    def _would_help(self, target: WarmTarget, new_chars: int) -> bool:
        chat = target.request.messages
        block = self.replica.info.block_tokens if self.replica.info else 1
        if len(chat) > 1 and self.warmed[:-1] != chat[:-1]:
            return True  # the history or the system prompt may have left the engine's cache
        if block > 1:
            return new_chars >= block * _CHARS_PER_TOKEN
        step = self.replica.dialect.step_chars
        if target.until != "words" or not step:
            is_there = chat == self.warmed and (self._is_closed or target.until != "turn")
            return not is_there and bool(chat[-1].text.strip())
        return chat[-1].text[-1:].isspace() and new_chars >= step

    async def _warm(self, request: Request, until: PrefillUntil, is_full_piece: bool) -> None:
        self._metrics.extra_requests.labels("warm_up").inc()
        started, self._warm_up = time.monotonic(), self._send(warm_up_for(request), until)
        await asyncio.wait([self._warm_up])
        succeeded = _has_succeeded(self._warm_up)
        self._warm_up, seconds = None, time.monotonic() - started
        if seconds > _SLOW_SECONDS:
            self.replica.backing_off.extend()
        if succeeded and is_full_piece:
            paced = int(self._piece_chars * min(4, _PIECE_SECONDS / seconds))
            self._piece_chars = min(max(paced, _PIECE_CHARS[0]), _PIECE_CHARS[1])

    def _send_draft(self, request: Request, control: Control) -> asyncio.Task[Finish]:
        def abort(_: object) -> None:
            sent.cancel()
            self.forget_draft(control)

        control.begin()
        self._drafts[control] = sent = self._send(request, "turn", control)
        control.cancelled.add_done_callback(abort)
        return sent

    def _send(
        self, request: Request, until: PrefillUntil, draft: Control | None = None
    ) -> asyncio.Task[Finish]:
        self.replica.slots.assign(self.lease)
        self.lease.speculating += 1
        can_be_open = self.replica.dialect.warms_open_ended and request.is_plain_text
        is_open = can_be_open and until != "turn" and not request.original
        call = replace(self.call(request), speculative=True, open_ended=is_open)
        sent = asyncio.create_task(self._complete(call, draft))
        sent.add_done_callback(self._count_end)
        return sent

    def _count_end(self, sent: asyncio.Task[Finish]) -> None:
        self.lease.speculating -= 1
        _has_succeeded(sent)  # or asyncio would log its error, which may quote unsent text

    async def _complete(self, call: Call, draft: Control | None) -> Finish:
        chat = call.request.messages

        def receive(piece: Piece) -> None:
            if draft and not draft.cancelled.done():
                self.warmed = chat
                draft.emit(piece)

        self.usage.add_request(call.request)
        try:
            finish = await self.replica.complete(call, receive)
        except EngineError as error:
            # What one conversation's request may have caused is no reason to pause the others.
            if error.kind in ("busy", "down"):
                self.replica.backing_off.extend(error.retry_after)
            elif error.kind != "too_long":
                self._backing_off.extend()
            if draft:
                draft.give_up()
            self._drop_target()
            raise
        self.replica.backing_off.reset()
        self._backing_off.reset()
        if not draft or (draft.early_pieces and not draft.cancelled.done()):
            self.warmed, self._is_closed = chat, not call.open_ended
            self.usage.add_speculation(call.request, finish.usage, call.open_ended)
            early = (finish.usage.prompt_tokens or 0) - self.usage.without_speculation(chat)
            self._report(Progress(max(0, early), len(chat[-1].text)))
        return finish


def _has_succeeded(sent: asyncio.Task[Finish]) -> bool:
    return not (sent.cancelled() or sent.exception())
