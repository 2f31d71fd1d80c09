"""A warmer carries out the plan for one box on one replica. It sends warm-ups and drafts."""

import asyncio
import hmac
import time
from dataclasses import replace

from ...core import Finish, Progress, Reasoning, Request
from ...wire.interface import WireRequest
from ..fingerprint import Fingerprint
from ..interface import Control, EngineWork, Owner, Report
from .archivist import Archivist
from .cache import ACTIVE_SECONDS, CHARS_PER_TOKEN
from .call import Call
from .errors import EngineError
from .flights import Flight
from .held import Held, Kind, Lease
from .plan import NO_SLOT, Engine, Refuse, Render, Restore, Send, Target, Wait, Work, plan
from .replica import Backoff, Replica
from .unsent import UnsentText
from .usage import UsageTracker

_SLOW_SECONDS, _QUEUED_SECONDS = 10, 0.5
_RETRY_SECONDS, _RETRIES = 0.25, 20  # for text that has to wait, while the typist may yet send it
_FAULT = Wait("the engine was not answering")


class Warmer:
    def __init__(self, replica: Replica, owner: Owner, report: Report) -> None:
        self.replica, self.usage = replica, UsageTracker(replica)
        self.lease, self.slot = Lease(owner.user * (owner.is_known and not owner.is_stored)), 0
        self.drafts: dict[Control, asyncio.Task[Finish]] = {}  # those sent, the oldest first
        self.work: Work | None = None
        self.refusal = ""
        self._owner, self._report, self._metrics = owner, report, replica.metrics
        salt = hmac.digest(replica.salt_key, owner.user.encode(), "sha256").hex()
        self._salt = salt if replica.profile.salts_cache else None
        self._unsent = UnsentText() if self._salt else replica.cache.unsent
        self._backing_off = Backoff()
        self._target: Target | None = None
        self._warm_up: asyncio.Task[Finish] | None = None
        self._working: asyncio.Task[None] | None = None

    @property
    def has_failed(self) -> bool:
        return bool(self._backing_off or self.replica.backing_off)

    def want(self, target: Target) -> None:
        if not target.prefix or target.prefix.is_awaited:
            self.replica.cache.wanted_at = time.monotonic()
        if not target.prefix:
            self.lease.active_until = time.monotonic() + ACTIVE_SECONDS
        elif self._target and self._target.prefix == target.prefix:
            return
        bare, waiting = target.request.with_last_text(""), self._target and self._target.draft
        if not self.work or self.work.request != bare:
            self._drop_target()
            prefix = target.prefix.fingerprint() if target.prefix else Fingerprint.of(bare)
            self.work = Work(bare, prefix, self.replica.dialect.load_options(bare))
            self.work.may_have_file = self.replica.uses_files
        self.work.reached, self.refusal = 0, ""
        if target.draft and self._sends_beside(target):
            if self._target and waiting:  # it is the likelier, and so is paid for first
                self._send_draft(self._target.request, waiting, self.work)
                self._target = None
            self._send_draft(target.request, target.draft, self.work)
            return
        if target.draft or not (waiting and waiting.is_held):
            self._drop_target()  # else the draft warms its text too
            self._target = target
        if target.draft and self._warm_up and self.replica.profile.bills:
            self._warm_up.cancel()  # a service has no queue, so nothing has to wait for one
        if not self._working or self._working.done():
            self._working = asyncio.create_task(self._work())

    async def settled(self) -> None:
        """Wait until there is nothing left to send."""
        if self._working:
            await asyncio.wait([self._working])

    async def claim(self, sent: Request, work: EngineWork, may_restore: bool = False) -> Held:
        """Get the engine ready for a sent request, and return what its slot will then hold."""
        self.stop()
        replica, cache, arrived_at = self.replica, self.replica.cache, time.monotonic()
        model, prompt = cache.model(replica.cache_name(sent)), Fingerprint.of(sent)
        if isinstance(sent, WireRequest):
            replica.glance_at(sent)
        if may_restore and replica.uses_files:
            await Archivist(replica, sent).before_message(prompt, self.lease, work)
        await replica.files.settled()
        slot = cache.slot_for(model, self.lease, prompt, time.monotonic(), "sent")
        await replica.flights.make_way(prompt, slot)
        (began, ended), model.loaded_early = model.loaded_early, (0, 0)
        work.queued_seconds = time.monotonic() - arrived_at - work.first_seconds
        loading = min(ended, time.monotonic()) - began if model.lost_at <= ended else 0
        work.saved_seconds = loading - work.queued_seconds
        self.slot = cache.slot_for(model, self.lease, prompt, time.monotonic(), "sent") or 0
        return self._held(sent, prompt, "sent")

    def call(self, request: Request, held: Held, control: Control | None = None) -> Call:
        replica, owner = self.replica, self._owner
        return Call(
            replica.model_for(request),
            replica.within_context(request),
            control=control,
            slot=self.slot if held.is_named else None,
            salt=self._salt,
            headers={name: owner.conversation for name in [replica.affinity_header] if name},
        )

    async def complete(self, call: Call, held: Held) -> Finish:
        """Send a request, so that no count of cached tokens in its answer tells of others' text.

        An application gets the engine's own bytes. So where someone else's unsent text may be in
        the cache, the request's whole prompt is warmed first, and all of it then counts as cached.
        """
        replica, request, now = self.replica, call.request, time.monotonic()
        is_private = bool(self._salt) and self._owner.is_known  # only this user's text is there
        is_counted = call.control and isinstance(request, WireRequest) and replica.shows_reuse
        if is_counted and not is_private and self._unsent.may_show(self.lease, request, now):
            self._metrics.extra_requests.labels("warm_up").inc()
            try:
                _, has_cut = await replica.complete(call.as_warm_up(), self.slot, replace(held))
                self._unsent.note_hidden(has_cut, now)
                if call.control:
                    call.control.work.hiding_seconds = time.monotonic() - now
            except EngineError as error:
                if error.kind == "down":  # else the request itself gets the engine's answer
                    raise
        if held.kind == "text":
            self._unsent.note(self.lease, request)
        return (await replica.complete(call, self.slot, held))[0]

    def note_reply(self, sent: Request, control: Control) -> None:
        """The slot now holds a sent request, and as much of its reply as the next one will have."""
        cache, now = self.replica.cache, time.monotonic()
        model = cache.model(self.replica.cache_name(sent))
        calls_tool = bool(control.written) and not control.written[-1].text
        if calls_tool or not any(isinstance(each, Reasoning) for each in control.written):
            reply = "".join(each.text for each in control.written)
            prompt = Fingerprint.of(sent).then(("assistant", reply))
        else:  # a template drops the thinking of all steps since the user's message
            asked = [at for at, each in enumerate(sent.messages) if each.role == "user"] or [0]
            prompt = Fingerprint.of(replace(sent, messages=sent.messages[: asked[-1] + 1]))
        before = cache.held(model, self.slot, self.lease, now)
        # A draft may have ended long ago, and its slot have gone to someone else.
        if not (control.began_early and before and before.lease is not self.lease):
            is_named = bool(before and before.is_named)
            held = Held(prompt, "sent", self.lease, now, is_named, calls_tool)
            if before:
                held.seconds = before.seconds
            cache.hold(model, self.slot, held)
        self.lease.active_until = now + ACTIVE_SECONDS

    def stop(self) -> None:
        """A warm-up in a slot runs on, since an engine ends it only after its batch anyway."""
        for control in self.drafts:
            control.give_up()
        self._drop_target()
        if not self.replica.cache.has_slots:
            self._abort_warm_up()

    def start_over(self, was_sent: bool = False) -> None:
        """The text that was warmed has been sent, or else withdrawn."""
        self.stop()
        self.work = None
        self.drafts = {each: task for each, task in self.drafts.items() if not task.done()}
        self._unsent.end_message(self.lease, was_sent)

    def forget_unsent(self) -> None:
        self.start_over()
        self.lease.active_until = 0
        self.usage.forget_unsent()

    def leave(self) -> None:
        self.forget_unsent()
        self._abort_warm_up()
        self.lease.user = ""

    def _sends_beside(self, target: Target) -> bool:
        """Tell whether a new draft goes out beside others. The oldest ends if there is no room."""
        running = [each for each, sent in self.drafts.items() if each.is_held and not sent.done()]
        room = max(1, self.replica.flights.room_for(self.lease))
        for control in running[: max(0, len(running) + 1 - room)]:
            control.give_up()
        has_others = running or (self._target and self._target.draft)
        is_allowed = self.replica.takes_unsent_text(self.replica.model_for(target.request), False)
        return room > 1 and bool(has_others) and is_allowed and not self._obstacle(target)

    def _drop_target(self) -> None:
        if self._target and self._target.draft:
            self._target.draft.give_up()
        self._target = None

    def _abort_warm_up(self) -> None:
        if self._warm_up and not self._warm_up.cancelling():
            self._warm_up.cancel()

    def _preempt(self) -> None:
        self._metrics.dropped_speculation.labels("submit").inc()
        self.stop()  # a finished draft needs no slot, and stays
        self._abort_warm_up()

    async def _work(self) -> None:
        retries, replica = _RETRIES, self.replica
        while (target := self._target) and (not target.draft or target.draft.is_held):
            is_unasked = bool(target.prefix and not target.prefix.is_awaited)
            await replica.files.settled(is_urgent=not is_unasked)
            engine = await replica.look_at(target.request, must_be_fresh=is_unasked)
            if target is not self._target or not (work := self.work) or replica.files.is_busy:
                continue
            step = self._obstacle(target) or plan(
                engine, self.lease, target, work, time.monotonic()
            )
            model = replica.model_for(target.request)
            if replica.info and not replica.takes_unsent_text(model, engine.model.is_hosted):
                step = Refuse("nothing may be sent early to this service")
            match step:
                case Send() | Render() if not replica.is_ready_for(target.request):
                    await replica.get_ready_for_chat(target.request, may_fail=True)
                case Render():
                    ends_in_system = bool(target.prefix and target.prefix.ends_in_system)
                    work.rendered = await replica.render(work.request, ends_in_system)
                case Restore(slot):
                    work.may_have_file, archivist = False, Archivist(replica, work.request)
                    if await archivist.restore(work.prefix, self.lease, slot, is_sent=False):
                        self._report(Progress(self.lease.restored_tokens))
                case Send():
                    await self._carry_out(step, engine, target, work)
                case Wait() if not target.prefix and retries:  # a prefix comes again at a sign
                    self._metrics.dropped_speculation.labels(
                        "fault" if step is _FAULT else "load"
                    ).inc()
                    if step is NO_SLOT:
                        replica.warn_of_slots()
                    retries -= bool(replica.info or replica.down)  # or it is still starting
                    await asyncio.sleep(_RETRY_SECONDS)
                case _:
                    self.refusal = step.reason
                    self._drop_target()
            if target.prefix and not self._target:
                self.work = None  # so that an idle box keeps no text

    def _obstacle(self, target: Target) -> Wait | None:
        replica = self.replica
        is_ready = replica.info and replica.model_for(target.request) and not replica.down
        if not is_ready or replica.backing_off or self._backing_off:
            return _FAULT
        if replica.is_near_rate_limit:
            return Wait("the service was near its rate limit")
        return None if replica.flights.room_for(self.lease) else NO_SLOT

    async def _carry_out(self, step: Send, engine: Engine, target: Target, work: Work) -> None:
        self.slot, started = step.slot, time.monotonic()
        if step.is_draft and target.draft:
            self._target = None
            if sent := self._send_draft(target.request, target.draft, work):
                await asyncio.wait([sent])
            return
        if engine.model.is_hosted and not target.pay(step.chars):
            self.refusal, self._target = "the cap on requests was reached", None
            return
        self._metrics.extra_requests.labels("warm_up").inc()
        request = target.request
        if step.text != request.last_text:
            request = request.with_last_text(step.text)
        held = self._held(request, work.prefix.then(("user", step.text)), step.kind)
        if step.kind == "text":
            work.text, work.is_closed = step.text, not step.prompt
            work.text_requests += 1
        else:
            work.reached = len(step.prompt) or work.prefix.chars + 1
        held.is_raw, share = (
            bool(step.prompt),
            len(step.prompt) / len((work.rendered or ".").rstrip()),
        )
        if step.kind == "raw" and share < 1:
            held.prompt = held.prompt.up_to(int(share * held.prompt.chars))
            held.piece_end = len(step.prompt)
        call = replace(
            self.call(request, held).as_warm_up(),
            prompt=step.prompt,
            pay_again=lambda: not engine.model.is_hosted or target.pay(len(step.text)),
        )
        self._warm_up = sent = self._send(call, held, is_lossy=step.is_lossy)
        await asyncio.wait([sent])
        self._warm_up, seconds = None, time.monotonic() - started
        if sent.cancelled() or (error := sent.exception()):
            if not (sent.cancelled() or isinstance(error, EngineError)):
                self._backing_off.extend()  # or the same request would go again at once
            return
        usage = sent.result().usage
        if step.kind == "text" and seconds > _SLOW_SECONDS:
            self.replica.backing_off.extend()
        if step.is_piece:  # a request's overhead is spent outside the slot, where nobody waits
            in_slot = (usage.prefill_ms or 0) / 1000 or seconds
            if step.kind == "text":
                engine.text_pieces.record(step.chars, in_slot)
            else:
                engine.prefix_pieces.record(step.chars, in_slot, seconds - in_slot)
            if (
                target.prefix
                and not target.prefix.is_awaited
                and seconds - in_slot > _QUEUED_SECONDS
            ):
                self.replica.cache.forget(engine.model)  # it has waited for another client
                engine.model.is_foreign = True
        if target.prefix:
            self._report(Progress(usage.prompt_tokens or held.prompt.chars // CHARS_PER_TOKEN))

    def _send_draft(
        self, request: Request, control: Control, work: Work
    ) -> asyncio.Task[Finish] | None:
        def abort(_: object) -> None:
            sent.cancel()
            self.drafts.pop(control, None)

        if not control.pay():
            control.give_up()
            return None
        control.begin()
        held = self._held(request, work.prefix.then(("user", request.last_text)), "text")
        call = replace(self.call(request, held, control), purpose="draft", pay_again=control.pay)
        self.drafts[control] = sent = self._send(call, held, is_lossy=True)
        work.text, work.is_closed = request.last_text, True  # even if it is aborted
        control.cancelled.add_done_callback(abort)
        return sent

    def _held(self, request: Request, prompt: Fingerprint, kind: Kind) -> Held:
        is_named = self.replica.names_slot(request, prompt, self.slot)
        return Held(prompt, kind, self.lease, time.monotonic(), is_named)

    def _send(self, call: Call, held: Held, is_lossy: bool) -> asyncio.Task[Finish]:
        sent = asyncio.create_task(self._complete_early(replace(call, is_unsent=True), held))
        self.replica.flights.start(sent, Flight(held, self.slot, is_lossy, self._preempt))
        # Or asyncio would log an error that may quote the text.
        sent.add_done_callback(lambda task: task.cancelled() or task.exception())
        return sent

    async def _complete_early(self, call: Call, held: Held) -> Finish:
        chat, draft, work = call.request.messages, call.control, self.work
        self.usage.add_request(call.request)
        model = self.replica.cache.model(self.replica.cache_name(call.request))
        before = self.replica.cache.held(model, self.slot, self.lease, time.monotonic())
        new_chars = held.prompt.chars_beyond(before.prompt if before else Fingerprint())
        is_for_prefix = bool(self._target and self._target.prefix)
        try:
            finish = await self.complete(call, held)
        except asyncio.CancelledError:
            if not (draft and draft.submitted.done()):
                self.usage.add_aborted(new_chars)
            raise
        except EngineError as error:
            # What one conversation's request may have caused is no reason to pause the others.
            if error.kind in ("busy", "down"):
                self.replica.backing_off.extend(error.retry_after)
            elif call.prompt and work:  # a whole request may work all the same
                work.rendered, work.reached = "", 0
                raise
            elif error.kind != "too_long" and not (is_for_prefix and error.kind == "setup"):
                self._backing_off.extend()
            if draft:
                draft.give_up()
            self.refusal = f"the engine {error}"
            self._drop_target()
            raise
        self.replica.backing_off.reset()
        self._backing_off.reset()
        if not draft or (draft.early_tokens and not draft.cancelled.done()):
            is_current = work is self.work  # else its text has been sent or withdrawn
            self.usage.add_speculation(call.request, finish.usage, bool(call.prompt), is_current)
            early = (finish.usage.prompt_tokens or 0) - self.usage.without_speculation(chat)
            if is_current and not is_for_prefix:
                self._report(Progress(max(0, early), len(chat[-1].text)))
        elif not (draft.is_held or draft.cancelled.done()):  # adopted before its first token
            self.usage.remove_request(call.request)
        return finish
