"""A warmer sends one box's early requests to one replica: warm-ups toward the text, and drafts."""

import asyncio
import hmac
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ...core import Finish, Messages, Progress, Request
from ...text import shared_length
from ...wire.interface import WireRequest
from ..interface import Control, Owner, PayForWarmUp, PrefillUntil, Report
from .call import Call
from .errors import EngineError
from .pieces import cached_chars, history_piece
from .replica import Backoff, Replica
from .slots import Lease
from .usage import UsageTracker

# A submit may wait for the warm-up in flight, so pieces are sized to take about this long.
_PIECE_SECONDS = 0.3
_PIECE_CHARS = 192, 16_384  # the least and the most
_SLOW_SECONDS = 10
_RETRY_SECONDS, _RETRIES = 0.5, 10  # for text that was refused, while the typist may yet send it
_CHARS_PER_TOKEN = 4
# A warm-up that is billed must add a paste, or a history long enough for a service to cache.
_BILLED_TEXT_CHARS, _BILLED_HISTORY_CHARS = 256, 3500


class WarmTarget(NamedTuple):
    request: Request
    until: PrefillUntil
    pay: PayForWarmUp
    draft: Control | None = None  # to be sent in place of the last warm-up


class Warmer:
    def __init__(self, replica: Replica, owner: Owner, report: Report) -> None:
        self.replica, self.usage, self.lease = replica, UsageTracker(replica), Lease(self._preempt)
        self.warmed: Messages = ()
        self.answered: Sequence[int] = ()  # cached with its reply, while the slot is ours
        self.drafts: dict[Control, asyncio.Task[Finish]] = {}  # those sent, the oldest first
        self._owner, self._report, self._metrics = owner, report, replica.metrics
        self._has_unsent = self._has_withdrawn = False  # text of these kinds may be in the cache
        self._is_salted = owner.is_known  # an unknown caller shares the cache until they type
        self._salt = hmac.digest(replica.salt_key, owner.user.encode(), "sha256").hex()
        self._backing_off = Backoff()
        self._target: WarmTarget | None = None
        self._warm_up: asyncio.Task[Finish] | None = None
        self._working: asyncio.Task[None] | None = None
        self._is_closed = False  # whether `warmed` is there with its closing tokens
        self._piece_chars = _PIECE_CHARS[0]

    def call(self, request: Request, control: Control | None = None) -> Call:
        replica, owner = self.replica, self._owner
        return Call(
            replica.model_for(request),
            replica.within_context(request),
            control=control,
            slot=self.lease.slot,
            salt=self._salt if self._is_salted else None,
            headers={name: owner.conversation for name in [replica.affinity_header] if name},
        )

    def want(self, target: WarmTarget) -> None:
        self.lease.renew()
        waiting = self._target and self._target.draft
        if target.draft and self._sends_beside(target.request):
            if self._target and waiting:  # it is the likelier, and so is paid for first
                self._send_draft(self._target.request, waiting)
                self._target = None
            self._send_draft(target.request, target.draft)
            return
        if target.draft or not (waiting and waiting.is_held):  # a draft warms its text too
            self._drop_target()
            self._target = target
        if target.draft and self._warm_up and self.replica.profile.bills:
            self._warm_up.cancel()  # a service has no queue, so nothing has to wait for one
        if not self._working or self._working.done():
            self._working = asyncio.create_task(self._work())

    async def finish_warm_up(self) -> None:
        """A submit sent beside a warm-up would land on another slot, whose cache is cold."""
        self._target = None
        if self._warm_up and self.replica.profile.cache_per_slot:
            await asyncio.wait([self._warm_up], timeout=_SLOW_SECONDS)
        self.stop()

    async def complete(self, call: Call) -> Finish:
        """Send a request, so that no count of cached tokens in its answer tells of others' text.

        An application gets the engine's own bytes. So where someone else's unsent text may be in
        the cache, the request's whole prompt is warmed first, and all of it then counts as cached.
        """
        replica, slots, request = self.replica, self.replica.slots, call.request
        body = request.body if isinstance(request, WireRequest) else None
        slot = call.slot if replica.dialect.names_slots and "id_slot" not in (body or ()) else None
        if replica.profile.salts_cache:  # only this session's own text is in its cache
            has_others = self._has_withdrawn and not self._owner.is_known
        else:
            has_others = slots.holds_others_text(self.lease, slot)
            if call.is_unsent:
                slots.note_unsent(self.lease, slot)
        if has_others and body and call.control and replica.shows_reuse:
            self._metrics.extra_requests.labels("warm_up").inc()
            try:
                await replica.dialect.complete(call.as_warm_up())
            except EngineError as error:
                if error.kind == "down":  # else the request itself gets the engine's answer
                    raise
        finish = await replica.dialect.complete(call)
        if finish.usage.prompt_tokens or finish.usage.reused_tokens is not None:  # so it has run
            slots.note_overwritten(self.lease, slot)
        replica.shows_reuse |= finish.usage.reused_tokens is not None and not replica.profile.bills
        return finish

    def stop(self) -> None:
        for control in self.drafts:
            control.give_up()
        self._drop_target()
        if self._warm_up and not self._warm_up.cancelling():
            self._warm_up.cancel()

    def start_over(self, was_sent: bool) -> None:
        """The text that was warmed has been submitted or withdrawn."""
        self.stop()
        self._has_withdrawn |= self._has_unsent and not was_sent
        self.warmed, self._has_unsent = (), False
        self.drafts = {each: sent for each, sent in self.drafts.items() if not sent.done()}
        self.replica.slots.disown(self.lease, was_sent)

    def forget_unsent(self) -> None:
        self.start_over(was_sent=False)
        self.lease.retire()
        self.usage.forget_unsent()

    def leave(self) -> None:
        self.start_over(was_sent=False)
        self.replica.slots.release(self.lease)

    def _sends_beside(self, request: Request) -> bool:
        """Tell whether a new draft goes out beside others. The oldest ends if there is no room."""
        running = [each for each, sent in self.drafts.items() if each.is_held and not sent.done()]
        room = max(1, self.replica.slots.room_for(self.lease))
        for control in running[: max(0, len(running) + 1 - room)]:
            control.give_up()
        has_others = running or (self._target and self._target.draft)
        is_allowed = self.replica.takes_unsent_text(self.replica.model_for(request), False)
        return room > 1 and bool(has_others) and is_allowed and not self._refusal(request)

    def _drop_target(self) -> None:
        if self._target and self._target.draft:
            self._target.draft.give_up()
        self._target = None

    def _preempt(self) -> None:
        if self.lease.early:
            self._metrics.dropped_speculation.labels("submit").inc()
            self.stop()
        self.warmed = self.answered = ()  # a finished draft needs no slot, and stays

    async def _work(self) -> None:
        retries, replica = _RETRIES, self.replica
        while (target := self._target) and (not target.draft or target.draft.is_held):
            request = target.request
            is_hosted = await replica.dialect.is_hosted(model := replica.model_for(request))
            if target is not self._target:
                continue
            is_wanted = not is_hosted or self._adds(target)
            if not (is_wanted and replica.takes_unsent_text(model, is_hosted)):
                self._drop_target()
            elif refusal := self._refusal(request):
                self._metrics.dropped_speculation.labels(refusal).inc()
                is_starting = not (replica.info or replica.down)  # or loading its model
                if not is_starting and not (retries := retries - 1):
                    self._drop_target()
                await asyncio.sleep(_RETRY_SECONDS)
            elif not is_hosted and (piece := self._piece(request)):
                await self._warm(target._replace(request=piece, until="words"), is_full_piece=True)
            else:
                self._target = None
                if target.draft and (sent := self._send_draft(request, target.draft)):
                    await asyncio.wait([sent])
                elif not target.draft and (
                    self._pays(target) if is_hosted else self._helps(target)
                ):
                    await self._warm(target, is_full_piece=False, is_hosted=is_hosted)

    def _refusal(self, request: Request) -> str | None:
        replica = self.replica
        is_ready = replica.info and replica.model_for(request) and not replica.down
        if not is_ready or replica.backing_off or self._backing_off:
            return "fault"
        if replica.is_near_rate_limit:
            return "load"
        if replica.slots.room_for(self.lease):
            return None
        replica.warn_of_slots()
        return "load"

    def _piece(self, request: Request) -> Request | None:
        """Return the next piece of a long history or a paste, if one is left to warm."""
        # Some templates put the tools last, and so would compute them again for every piece.
        if self.replica.profile.cache_per_slot and not request.tools:
            known = cached_chars(request.messages, self.warmed, self.answered)
            if piece := history_piece(request, known, self._piece_chars):
                return piece
        end = len(request.last_text) - self._new_chars(request) + self._piece_chars
        is_long = end < len(request.last_text)
        return request.with_last_text(request.last_text[:end]) if is_long else None

    def _new_chars(self, request: Request) -> int:
        """Return how much of the last message's text hasn't been warmed."""
        text, is_same_chat = request.last_text, self.warmed[:-1] == request.messages[:-1]
        known = shared_length(self.warmed[-1].text, text) if self.warmed and is_same_chat else 0
        return len(text) - known

    def _uncached_chars(self, chat: Messages) -> int:
        return sum(len(each.text) for each in chat) - cached_chars(chat, self.warmed, self.answered)

    def _adds(self, target: WarmTarget) -> bool:
        """Tell whether a request that is billed would be worth anything."""
        request = target.request
        if target.draft or self._new_chars(request) >= _BILLED_TEXT_CHARS:
            return True
        return self._uncached_chars(request.messages) >= _BILLED_HISTORY_CHARS

    def _pays(self, target: WarmTarget) -> bool:
        return target.pay(self._uncached_chars(target.request.messages))

    def _helps(self, target: WarmTarget) -> bool:
        """Tell whether a warm-up that is free would shorten the wait."""
        chat, new_chars = target.request.messages, self._new_chars(target.request)
        block = self.replica.info.block_tokens if self.replica.info else 1
        if len(chat) > 1 and self.warmed[:-1] != chat[:-1]:
            return True  # the history or the system prompt may have left the engine's cache
        if block > 1:
            return new_chars >= block * _CHARS_PER_TOKEN
        step = self.replica.profile.step_chars
        if target.until != "words" or not step:
            is_there = chat == self.warmed and (self._is_closed or target.until != "turn")
            return not is_there and bool(chat[-1].text.strip())
        return chat[-1].text[-1:].isspace() and new_chars >= step

    async def _warm(self, target: WarmTarget, is_full_piece: bool, is_hosted: bool = False) -> None:
        self._metrics.extra_requests.labels("warm_up").inc()
        self.replica.slots.claim(self.lease)
        request, started = target.request, time.monotonic()
        may_be_open = target.until != "turn" and type(request) is Request and request.is_plain_text
        call = replace(
            self.call(request).as_warm_up(),
            open_ended=may_be_open and self.replica.dialect.warms_open_ended,
            pay_again=lambda: not is_hosted or target.pay(len(request.last_text)),
        )
        self._warm_up = sent = self._send(call)
        await asyncio.wait([sent])
        self._warm_up, seconds = None, time.monotonic() - started
        if seconds > _SLOW_SECONDS:
            self.replica.backing_off.extend()
        if is_full_piece and _has_succeeded(sent):
            paced = int(self._piece_chars * min(4, _PIECE_SECONDS / seconds))
            self._piece_chars = min(max(paced, _PIECE_CHARS[0]), _PIECE_CHARS[1])

    def _send_draft(self, request: Request, control: Control) -> asyncio.Task[Finish] | None:
        def abort(_: object) -> None:
            sent.cancel()
            self.drafts.pop(control, None)

        if not control.pay():
            control.give_up()
            return None
        control.begin()
        self.replica.slots.claim(self.lease)
        call = replace(self.call(request, control), purpose="draft", pay_again=control.pay)
        self.drafts[control] = sent = self._send(call)
        self.warmed, self._is_closed = request.messages, True  # even if it is aborted
        control.cancelled.add_done_callback(abort)
        return sent

    def _send(self, call: Call) -> asyncio.Task[Finish]:
        self._has_unsent = self._is_salted = True
        call = replace(call, is_unsent=True, salt=self._salt)
        sent = asyncio.create_task(self._complete_early(call))
        self.replica.slots.start_early(self.lease, sent)
        sent.add_done_callback(_has_succeeded)  # or asyncio would log an error that may quote it
        return sent

    async def _complete_early(self, call: Call) -> Finish:
        chat, draft = call.request.messages, call.control
        self.usage.add_request(call.request)
        try:
            finish = await self.complete(call)
        except EngineError as error:
            # What one conversation's request may have caused is no reason to pause the others.
            if error.kind in ("busy", "down"):
                self.replica.backing_off.extend(error.retry_after)
            elif error.kind != "too_long":
                self._backing_off.extend()
            if draft:
                draft.give_up()
                self.warmed = ()
            self._drop_target()
            raise
        self.replica.backing_off.reset()
        self._backing_off.reset()
        if not draft or (draft.early_tokens and not draft.cancelled.done()):
            self.warmed, self._is_closed = chat, not call.open_ended
            self.usage.add_speculation(call.request, finish.usage, call.open_ended)
            early = (finish.usage.prompt_tokens or 0) - self.usage.without_speculation(chat)
            self._report(Progress(max(0, early), len(chat[-1].text)))
        return finish


def _has_succeeded(sent: asyncio.Task[Finish]) -> bool:
    return not (sent.cancelled() or sent.exception())
