"""A warmer sends one box's early requests to one replica: warm-ups toward the text, and drafts."""

import asyncio
import hmac
import time
from dataclasses import replace

from ...core import Finish, Progress, Request
from ...wire.interface import WireRequest
from ..interface import Control, Owner, Prefix, Report
from .box_cache import CHARS_PER_TOKEN, BoxCache, WarmTarget
from .call import Call
from .contents import fingerprints
from .errors import EngineError
from .prefix import SHORT_CHARS, RenderedPrefix
from .replica import Backoff, Replica
from .slots import Lease
from .usage import UsageTracker

_SLOW_SECONDS = 10
_RETRY_SECONDS, _RETRIES = 0.5, 10  # for text that was refused, while the typist may yet send it


class Warmer:
    def __init__(self, replica: Replica, owner: Owner, report: Report) -> None:
        self.replica, self.usage = replica, UsageTracker(replica)
        self.lease = Lease(self._preempt, self._forget_cache, owner.user)
        self.cache = BoxCache(replica, self.lease)
        self.drafts: dict[Control, asyncio.Task[Finish]] = {}  # those sent, the oldest first
        self._owner, self._report, self._metrics = owner, report, replica.metrics
        self._has_unsent = self._has_withdrawn = False  # text of these kinds may be in the cache
        salt = hmac.digest(replica.salt_key, owner.user.encode(), "sha256").hex()
        self._salt = salt if replica.salts_cache else None
        self._backing_off = Backoff()
        self._target: WarmTarget | None = None
        self._warm_up: asyncio.Task[Finish] | None = None
        self._warming: Prefix | None = None  # if that warm-up is for one
        self._working: asyncio.Task[None] | None = None

    def call(self, request: Request, control: Control | None = None) -> Call:
        replica, owner = self.replica, self._owner
        return Call(
            replica.model_for(request),
            replica.within_context(request),
            control=control,
            slot=self.lease.slot,
            salt=self._salt,
            headers={name: owner.conversation for name in [replica.affinity_header] if name},
        )

    def want(self, target: WarmTarget) -> None:
        if not target.prefix:
            self.lease.renew()
        elif self._target and self._target.prefix == target.prefix:
            return
        if target.prefix or self.lease.slot is None:
            self.cache.rendered = None  # the cache may have changed since
        waiting = self._target and self._target.draft
        if target.draft and self._sends_beside(target):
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

    async def make_way_for(self, sent: Request) -> None:
        """A terminal's message waits for its own prefix, as it would else get another slot."""
        self._drop_target()
        prefix = self._warming
        is_slotted = prefix and prefix.is_for_terminal and self.replica.profile.cache_per_slot
        if self._warm_up and prefix and is_slotted and prefix.starts(sent):
            await asyncio.wait([self._warm_up])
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
            if call.is_unsent and not call.is_prefix:
                slots.note_unsent(self.lease, slot)
        if has_others and body and call.control and replica.shows_reuse:
            self._metrics.extra_requests.labels("warm_up").inc()
            try:
                await replica.complete(call.as_warm_up())
            except EngineError as error:
                if error.kind == "down":  # else the request itself gets the engine's answer
                    raise
        finish = await replica.complete(call)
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

    def start_over(self, sent: Request | None = None) -> None:
        """The text that was warmed has been `sent`, or else withdrawn."""
        self.stop()
        self._has_withdrawn |= self._has_unsent and not sent
        self.cache.warmed, self.cache.rendered, self._has_unsent = (), None, False
        self.cache.answered = fingerprints(sent.messages) if sent else self.cache.answered
        self.drafts = {each: task for each, task in self.drafts.items() if not task.done()}
        self.replica.slots.disown(self.lease, was_sent=bool(sent))

    def forget_unsent(self) -> None:
        self.start_over()
        self.lease.retire()
        self.usage.forget_unsent()

    def leave(self, erase: bool = False) -> None:
        self.start_over()
        if erase:
            self.replica.slots.erase(self.lease)
        self.replica.slots.release(self.lease)

    def _sends_beside(self, target: WarmTarget) -> bool:
        """Tell whether a new draft goes out beside others. The oldest ends if there is no room."""
        running = [each for each, sent in self.drafts.items() if each.is_held and not sent.done()]
        room = max(1, self.replica.slots.room_for(self.lease))
        for control in running[: max(0, len(running) + 1 - room)]:
            control.give_up()
        has_others = running or (self._target and self._target.draft)
        is_allowed = self.replica.takes_unsent_text(self.replica.model_for(target.request), False)
        return room > 1 and bool(has_others) and is_allowed and not self._refusal(target)

    def _drop_target(self) -> None:
        if self._target and self._target.draft:
            self._target.draft.give_up()
        self._target = None

    def _preempt(self) -> None:
        if self.lease.early:
            self._metrics.dropped_speculation.labels("submit").inc()
            self.stop()
        self._forget_cache()  # a finished draft needs no slot, and stays

    def _forget_cache(self) -> None:
        rendered = self.cache.rendered
        if rendered and rendered.warmed_chars and not rendered.is_cached:
            self._drop_target()  # or an engine that keeps nothing would get its pieces without end
        self.cache.forget()

    async def _work(self) -> None:
        retries, replica = _RETRIES, self.replica
        while (target := self._target) and (not target.draft or target.draft.is_held):
            is_hosted = await replica.dialect.is_hosted(model := replica.model_for(target.request))
            may_load = not target.prefix or target.prefix.is_awaited
            fits = is_hosted or await replica.residence.admits(model, target.request, may_load)
            if target is not self._target:
                continue
            is_wanted = self.cache.is_worth_a_bill(target) if is_hosted else fits
            if not (is_wanted and replica.takes_unsent_text(model, is_hosted)):
                self._drop_target()
            elif not (refusal := self._refusal(target)):
                await self._step(target, is_hosted)
            elif target.prefix:  # it is asked for again at the next sign
                self._drop_target()
            else:
                self._metrics.dropped_speculation.labels(refusal).inc()
                is_starting = not (replica.info or replica.down)  # or loading its model
                if not is_starting and not (retries := retries - 1):
                    self._drop_target()
                await asyncio.sleep(_RETRY_SECONDS)

    async def _step(self, target: WarmTarget, is_hosted: bool) -> None:
        """Take one step toward the target: the prefix first, then a paste, and then the whole."""
        request, rendered, pieces = target.request, self.cache.rendered, self.replica.pieces
        text, known = request.last_text, len(request.last_text) - self.cache.new_chars(request)
        has_slots = self.replica.profile.cache_per_slot and not is_hosted
        if has_slots and not (rendered and rendered.is_for(request)):
            rendered = await self.cache.render(target)
            if self._target and (target.prefix or self.lease.slot is not None):
                self.cache.rendered = rendered
        elif has_slots and rendered and not rendered.is_cached:
            await self._warm_prefix(target, rendered)
        elif not is_hosted and (end := pieces.end_of_next(text, known)) < len(text):
            piece = target._replace(request=request.with_last_text(text[:end]), until="words")
            await self._warm(piece, chars=end - known)
        else:
            self._target = None
            if target.draft and (sent := self._send_draft(request, target.draft)):
                await asyncio.wait([sent])
            elif not target.draft and self._is_due(target, is_hosted):
                await self._warm(target, is_hosted=is_hosted)

    def _is_due(self, target: WarmTarget, is_hosted: bool) -> bool:
        """Tell whether a warm-up goes out. One that is billed is then paid for."""
        if is_hosted:
            return target.pay(self.cache.uncached_chars(target.request.messages))
        return self.cache.gains_from(target)

    def _refusal(self, target: WarmTarget) -> str | None:
        replica = self.replica
        is_ready = replica.info and replica.model_for(target.request) and not replica.down
        if not is_ready or replica.backing_off or self._backing_off:
            return "fault"
        if replica.is_near_rate_limit:
            return "load"
        needs_slot = replica.profile.cache_per_slot and self.lease.slot is None
        lacks_slot = needs_slot and self.cache.slot_for(target) is None
        if replica.slots.room_for(self.lease) and not lacks_slot:
            return None
        if not target.prefix:
            replica.warn_of_slots()
        return "load"

    async def _warm_prefix(self, target: WarmTarget, rendered: RenderedPrefix) -> None:
        start = rendered.cached_chars
        end = self.replica.pieces.end_of_next(rendered.prompt, start)
        piece = target._replace(request=rendered.request, until="words")
        sent = await self._warm(piece, end - start, prompt=rendered.prompt[:end])
        if _has_succeeded(sent):
            rendered.cached_chars, rendered.warmed_chars = end, rendered.warmed_chars + end - start
            if rendered is self.cache.rendered:
                self.cache.note_early(rendered.request)
            if target.prefix and rendered.warmed_chars >= SHORT_CHARS:
                self._report(Progress(rendered.warmed_chars // CHARS_PER_TOKEN))
        elif not sent.cancelled():  # a whole request may work all the same
            self.cache.rendered = RenderedPrefix(rendered.request)

    async def _warm(
        self, target: WarmTarget, chars: int = 0, prompt: str = "", is_hosted: bool = False
    ) -> asyncio.Task[Finish]:
        """Send a warm-up, and wait for its end. `chars` is its size, if it is a piece."""
        self._metrics.extra_requests.labels("warm_up").inc()
        request, started = target.request, time.monotonic()
        self.cache.claim(request, target.prefix)
        may_be_open = target.until != "turn" and type(request) is Request and request.is_plain_text
        call = replace(
            self.call(request).as_warm_up(),
            open_ended=bool(prompt) or (may_be_open and self.replica.dialect.warms_open_ended),
            prompt=prompt,
            is_prefix=bool(target.prefix),
            pay_again=lambda: not is_hosted or target.pay(len(request.last_text)),
        )
        self._warm_up = sent = self._send(call)
        self._warming = target.prefix
        await asyncio.wait([sent])
        self._warm_up, self._warming, seconds = None, None, time.monotonic() - started
        if seconds > _SLOW_SECONDS:
            self.replica.backing_off.extend()
        if chars and _has_succeeded(sent):
            # A request's overhead is spent outside the slot, where it keeps nobody waiting.
            self.replica.pieces.record(
                chars, (sent.result().usage.prefill_ms or 0) / 1000 or seconds
            )
        return sent

    def _send_draft(self, request: Request, control: Control) -> asyncio.Task[Finish] | None:
        def abort(_: object) -> None:
            sent.cancel()
            self.drafts.pop(control, None)

        if not control.pay():
            control.give_up()
            return None
        control.begin()
        self.cache.claim(request)
        call = replace(self.call(request, control), purpose="draft", pay_again=control.pay)
        self.drafts[control] = sent = self._send(call)
        self.cache.warmed, self.cache.is_closed = request.messages, True  # even if it is aborted
        control.cancelled.add_done_callback(abort)
        return sent

    def _send(self, call: Call) -> asyncio.Task[Finish]:
        if not call.is_prefix:
            self._has_unsent = True
        call = replace(call, is_unsent=True)
        self.cache.note_early(call.request)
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
            elif error.kind != "too_long" and not (call.is_prefix and error.kind == "setup"):
                self._backing_off.extend()
            if draft:
                draft.give_up()
                self.cache.warmed = ()
            self._drop_target()
            raise
        self.replica.backing_off.reset()
        self._backing_off.reset()
        if not draft or (draft.early_tokens and not draft.cancelled.done()):
            self.cache.warmed, self.cache.is_closed = chat, not call.open_ended
            self.usage.add_speculation(call.request, finish.usage, call.open_ended)
            early = (finish.usage.prompt_tokens or 0) - self.usage.without_speculation(chat)
            if not (call.is_prefix and call.prompt):
                self._report(Progress(max(0, early), len(chat[-1].text)))
        elif not (draft.is_held or draft.cancelled.done()):  # adopted before its first token
            self.usage.remove_request(call.request)
        return finish


def _has_succeeded(sent: asyncio.Task[Finish]) -> bool:
    return not (sent.cancelled() or sent.exception())
