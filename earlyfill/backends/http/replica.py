"""A replica is one running engine. It knows whether that is well, and what runs on it."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import httpx

from ...core import Finish, Request
from ...metrics import Metrics
from ...wire.chat_completions import CHAT_COMPLETIONS
from ...wire.interface import WireRequest
from ..fingerprint import Fingerprint
from .cache import CHARS_PER_TOKEN, LONG_CHARS, SETTLE_SECONDS, EngineCache, ModelCache
from .call import Call
from .dialect import Dialect, EngineInfo
from .errors import UNKNOWN_SHAPE, EngineError, is_busy, is_near_rate_limit, retry_after
from .flights import Flights
from .held import Held
from .pieces import PieceSizer
from .plan import SHORT_CHARS, Engine
from .profiles import Traits
from .savings import carry_over, settle, source_of, was_displaced
from .slot_files import SlotFiles
from .template import Template

log = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0
_LONGEST_RETRY_AFTER = 600
_RATE_LIMIT_SECONDS = 60  # most limits are for a minute
_WARNING_SECONDS = 600  # between two warnings that the slots are the limit
_FRESH_SECONDS = 1  # between two pings or two looks at the models, however often they are wanted
_CLOSING_SECONDS = 2
_PAUSE = "Warm-ups of %s pause for %s at %s, since the next request computed it again. %s"
_TEXT_PIECE_SECONDS = 0.25  # a submit waits for the piece in flight, even if its text has gone
_KINDS = {"raw": "a rendered prefix", "chat": "a prefix with a dummy turn", "text": "typed text"}


class Backoff:
    """Speculation pauses twice as long after each fault in a row."""

    def __init__(self) -> None:
        self._seconds = self._until = 0.0

    def __bool__(self) -> bool:
        return time.monotonic() < self._until

    def extend(self, retry_after: float = 0) -> None:
        """Replies are retried at `retry_after`, so speculation comes back later than that."""
        if not self:  # requests that fail together count as one fault
            self._seconds = min(2 * self._seconds or _FIRST_PAUSE, _LONGEST_PAUSE)
        pause = self._seconds + min(retry_after, _LONGEST_RETRY_AFTER)
        self._until = max(self._until, time.monotonic() + pause)

    def reset(self) -> None:
        """The next fault is the first in a row. A pause that has begun runs its course."""
        if not self:
            self._seconds = 0


def needs_model(info: EngineInfo) -> EngineError:
    return EngineError(
        "needs a --model", "setup", f"It has {', '.join(info.models[:9]) or 'none'}."
    )


class Replica:
    def __init__(self, dialect: Dialect, metrics: Metrics, salt_key: bytes) -> None:
        self._settings = settings = dialect.settings
        self.dialect, self.profile, self.name = dialect, dialect.profile, dialect.client.name
        self.metrics, self.salt_key = metrics, salt_key
        self.affinity_header = settings.affinity_header
        self.model = settings.model or ""
        self.info: EngineInfo | None = None
        self.cache = EngineCache(
            settings.backend_slots or self.profile.slots, self.profile.cache_per_slot
        )
        self.flights, self.template = (
            Flights(self.cache, self.profile.drops_aborted),
            Template(dialect),
        )
        self.files = SlotFiles(dialect.client.url, settings)
        may_save = settings.slot_files_size and settings.chosen_mode != "off"
        self.uses_files = bool(
            self.profile.has_slot_files and may_save and not settings.prefill_url
        )
        self.down = False  # from a failure until it answers again
        self.shows_reuse = self.profile.shows_reuse  # or a later version has been seen to
        self.has_reused, self.backing_off = False, Backoff()
        self.has_safe_options = CHAT_COMPLETIONS.is_safe_early(settings.backend_options)
        dialect.after_reply, dialect.client.on_answer = self.template.after_reply, self._note_answer
        self._pieces = PieceSizer(self.profile.piece_seconds), PieceSizer(_TEXT_PIECE_SECONDS)
        self._rate_limited_until = self._checked = self._warned = -math.inf
        self._tasks: dict[str, asyncio.Task[None]] = {}  # those that all callers share
        self._settling: asyncio.TimerHandle | None = None

    async def connect(self) -> None:
        """Inspect it at first, and after a failure, as it may have restarted as something else."""
        await self._once("connect", self._inspect)

    def model_for(self, request: Request) -> str:
        if isinstance(request, WireRequest):
            return str(request.body.get("model"))
        return request.model or self.model

    def cache_name(self, request: Request) -> str:
        return self.dialect.cache_name(self.model_for(request))

    def is_ready_for(self, request: Request) -> bool:
        """Our own chat has to know the template. An application's request needs nothing."""
        learning = self._tasks.get("learn")
        return isinstance(request, WireRequest) or bool(learning and learning.done())

    async def get_ready_for_chat(self, request: Request, may_fail: bool = False) -> None:
        """This loads the model and may probe it, so it waits until someone wants to chat."""
        try:
            await self._once("learn", lambda: self._learn(Call(self.model_for(request), request)))
        except EngineError as error:
            self._tasks.pop("learn", None)
            if not may_fail:
                raise
            self.backing_off.extend(error.retry_after)

    async def look_at(self, request: Request, must_be_fresh: bool = False) -> Engine:
        """Return what is known of the request's model. Looking changes nothing in the engine."""
        is_hosted = await self.dialect.is_hosted(name := self.model_for(request))
        await self._look(0 if must_be_fresh else _FRESH_SECONDS)
        model = self.cache.model(self.dialect.cache_name(name))
        model.is_hosted = is_hosted
        if not (model.traits or is_hosted):
            with suppress(EngineError, *UNKNOWN_SHAPE):
                model.traits = await self.dialect.traits(name)
        blocks = self.info.block_tokens if self.info else 1
        steps = self.profile.step_chars, blocks * CHARS_PER_TOKEN * (blocks > 1)
        return Engine(self.cache, model, model.traits or Traits(), *self._pieces, *steps)

    async def notice_restart(self, model: ModelCache) -> None:
        if model.in_flight:
            return
        if not model.process or await self.dialect.process(model.name) != model.process:
            await self._look(0)

    def glance_at(self, request: Request) -> None:
        """While a message is on its way, find out what would explain a long wait for it."""
        name, model = self.model_for(request), self.cache.model(self.cache_name(request))

        async def glance() -> None:
            with suppress(EngineError, *UNKNOWN_SHAPE):
                process = await self.dialect.process(name)
                if not await self.dialect.is_hosted(name):
                    model.note_process(process, now)
                    model.traits = model.traits or await self.dialect.traits(name)

        if self.cache.has_slots and not model.in_flight:
            now = time.monotonic()
            self._once("glance", glance, again=True).cancel()  # which leaves the work running

    async def render(self, request: Request, ends_in_system: bool) -> str:
        call = Call(self.model_for(request), request, is_unsent=True)
        with suppress(EngineError, *UNKNOWN_SHAPE), self.using(call) as model:
            with self._loading_early(model):
                rendered = await self.template.render_prefix(call, ends_in_system)
            if self.cache.is_unloaded(model.name):  # that has loaded it
                await self._look(0)
            return rendered
        return ""  # the request that follows finds out whether the engine is unwell

    def names_slot(self, request: Request, prompt: Fingerprint, slot: int) -> bool:
        """Left to itself, an engine may find a prompt that we don't know it to have."""
        model = self.cache.model(self.cache_name(request))
        held = model.slots.get(slot)
        is_placed = held and held.is_named and held.prompt.shared_chars(prompt) >= LONG_CHARS
        is_safe = model.is_known or is_placed or prompt.chars < LONG_CHARS
        return bool(self._settings.prefill_url or (self.dialect.names_slots and is_safe))

    async def complete(self, call: Call, slot: int, held: Held) -> tuple[Finish, bool]:
        """Send a request, and check what it reused. Also tell whether it cut unsent text off."""
        with self.using(call) as model:
            if call.is_unsent or not isinstance(call.request, WireRequest):
                await self._load(call)
            before = self.cache.held(model, slot, held.lease, time.monotonic())
            is_alone, started, control = model.in_flight == 1, time.monotonic(), call.control
            latest = max(model.slots.values(), key=lambda each: each.at, default=None)
            if not before and latest and not latest.prompt.shared_chars(held.prompt):
                before = latest  # it may have been warmed for this request, and in vain
            source = source_of(held, model, before)
            if control:
                control.work.was_displaced = was_displaced(held, model, before)
            self.cache.hold(model, slot, held)
            is_held, held.tokens = False, before.tokens_in(held.prompt) if before else 0
            try:
                finish, is_held = await self.dialect.complete(call), not control
            except asyncio.CancelledError:
                # Only its new text is in doubt. To start again would cut off what has been warmed.
                if before and held.kind == "text" and self.cache.has_slots:
                    new_chars = held.prompt.chars_beyond(before.prompt)
                    is_held = new_chars < len(call.request.last_text) + SHORT_CHARS
                raise
            finally:
                if not (is_held or (control and control.tokens)):
                    self.cache.doubt(model, slot, held)
        usage, held.at = finish.usage, time.monotonic()
        self.has_reused |= bool(usage.reused_tokens)
        self.shows_reuse |= bool(usage.reused_tokens) and not self.profile.bills
        usage = usage if self.shows_reuse else replace(usage, reused_tokens=None)  # or a false 0
        held.tokens, held.is_counted = usage.prompt_tokens or held.tokens, bool(usage.prompt_tokens)
        seconds = (usage.prefill_ms or 0) / 1000
        if not (seconds or control):
            seconds = held.at - started
        elif not seconds and control and len(control.written) > 1:
            seconds = control.first_token_seconds * bool(control.written[0].text)
        carry_over(source, held, usage, seconds, is_early=call.is_unsent and not control)
        if control:
            control.work.is_counted = self.shows_reuse or self.profile.bills
            settle(held, model, control.work)
        if not (model.is_hosted or self.profile.bills):
            for kind in model.effect.check(before, held, usage, seconds * is_alone):
                log.warning(_PAUSE, _KINDS[kind], call.model, self.name, self.profile.cache_advice)
        is_after_text = before and before.kind == "text" and before.is_counted
        return finish, bool(
            before and is_after_text and 2 * (usage.reused_tokens or 0) >= before.tokens
        )

    @contextmanager
    def using(self, call: Call) -> Iterator[ModelCache]:
        """Mark a request of ours, so that what it changes isn't taken for another client's work."""
        model = self.cache.model(self.dialect.cache_name(call.model))
        model.in_flight += 1
        if self.cache.is_unloaded(model.name):  # so it may unload another
            self.cache.looked_at = -math.inf
        model.own_options, model.own_context = self.dialect.load_options(call.request), None
        try:
            yield model
        finally:
            model.in_flight, model.used_at = model.in_flight - 1, time.monotonic()
            if self._settling:
                self._settling.cancel()
            if self.cache.has_slots and self._settings.chosen_mode != "off":
                self._settling = asyncio.get_running_loop().call_later(
                    SETTLE_SECONDS, self._look, 0
                )

    def note_passed(self) -> None:
        """A request that we couldn't read has run. It was our application's, and no stranger's."""
        self.cache.forget()
        for name in self.cache.loaded or ():
            self.cache.model(name).used_at = time.monotonic()

    def takes_unsent_text(self, model: str, is_hosted: bool) -> bool:
        """A third party gets none until the operator sets a mode, and none that it would act on."""
        is_allowed = not is_hosted or self._settings.mode is not None
        options = self._settings.backend_options | {"model": model}
        return is_allowed and CHAT_COMPLETIONS.is_safe_early(options)

    @property
    def is_near_rate_limit(self) -> bool:
        return time.monotonic() < self._rate_limited_until

    def within_context(self, request: Request) -> Request:
        """Lower `max_tokens` by an estimate, where the engine wouldn't end the reply itself."""
        shifted_at = self.info and self.profile.shifts_context and self.info.context_tokens
        context = min(filter(None, (self._settings.context_tokens, shifted_at)), default=0)
        if not (context and (asked := request.sampling.max_tokens)):
            return request
        left = max(context - round(request.estimated_tokens), context // 16, 1)
        return replace(request, sampling=replace(request.sampling, max_tokens=min(asked, left)))

    async def check(self) -> None:
        """Notice that the engine has gone, so that it takes no failed reply to find out."""
        if not self.down and time.monotonic() - self._checked > _FRESH_SECONDS:
            self._checked = time.monotonic()
            try:
                await self.dialect.client.ping()
            except EngineError as error:
                self.fail(error)

    def note(self, error: EngineError) -> None:
        """A reply has failed. What one request may have caused doesn't count against the engine."""
        if error.kind in ("setup", "down"):
            self.fail(error)
        elif error.kind == "busy":
            self.make_room(error.retry_after)

    def make_room(self, retry_after: float) -> None:
        """The engine is too busy for a reply, so all speculation on it ends."""
        self.backing_off.extend(retry_after)
        self.flights.preempt_all()

    def fail(self, error: EngineError, detail: str = "") -> None:
        if not self.down:
            log.warning("The engine at %s %s %s", self.name, str(error), detail)
        self.down = True
        self.cache.forget()  # it may come back as a new process
        self.backing_off.extend()
        self._tasks = {name: task for name, task in self._tasks.items() if not task.done()}

    def warn_of_slots(self) -> None:
        if time.monotonic() - self._warned > _WARNING_SECONDS:
            self._warned = time.monotonic()
            log.warning(
                "Speculation was refused, since all %d slots of %s are in use. "
                "If the engine serves more requests at once, raise --backend-slots.",
                self.cache.slots,
                self.name,
            )

    async def close(self) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self.files.settled(), _CLOSING_SECONDS)
        for each in filter(None, (*self._tasks.values(), self.template.probing, self._settling)):
            each.cancel()
        for _ in range(2):  # the second cuts short what an abort waits for
            for task in self.flights.running:
                task.cancel()
            await asyncio.sleep(0)
        await self.dialect.client.close()

    def _once(
        self, name: str, work: Callable[[], Any], again: bool = False
    ) -> asyncio.Future[None]:
        """Start the work, or `again` if it has ended. It goes on if a caller is cancelled."""
        if name not in self._tasks or (again and self._tasks[name].done()):
            self._tasks[name] = task = asyncio.create_task(work())
            task.add_done_callback(lambda _: task.cancelled() or task.exception())
        return asyncio.shield(self._tasks[name])

    @contextmanager
    def _loading_early(self, model: ModelCache) -> Iterator[None]:
        """Time an early request that loads the model, if it does."""
        if not self.cache.is_unloaded(model.name):
            yield
            return
        model.loaded_early = (started := time.monotonic()), math.inf
        try:
            yield
        finally:
            if model.loaded_early[0] == started:
                model.loaded_early = started, time.monotonic()

    def _look(self, age: float) -> asyncio.Future[None]:
        """Ask for the engine's models, unless the last look is no older than that."""

        async def look() -> None:
            started, loaded = time.monotonic(), None
            with suppress(EngineError, *UNKNOWN_SHAPE):
                loaded = await self.dialect.loaded_models()
            self.cache.note_look(loaded, started)

        return self._once("look", look, again=time.monotonic() - self.cache.looked_at >= age)

    async def _load(self, call: Call) -> None:
        """A request that is aborted would abort its model's loading too, so that goes first."""
        if self.dialect.unloads_models and not await self.dialect.is_hosted(call.model):
            await self._look(5 * _FRESH_SECONDS)
            if self.cache.is_unloaded(name := self.dialect.cache_name(call.model)):
                with self._loading_early(self.cache.model(name)):
                    await self._once(f"load {name}", lambda: self.dialect.load(call), again=True)
                await self._look(0)

    def _note_answer(self, answer: httpx.Response) -> None:
        """What is left of a service's rate limit is kept for real messages."""
        if (is_near := is_near_rate_limit(answer.headers)) is not None:
            self._rate_limited_until = time.monotonic() + _RATE_LIMIT_SECONDS * is_near
        if is_busy(answer.status_code):
            self.make_room(retry_after(answer.headers))

    async def _inspect(self) -> None:
        try:
            await self._read_info()
            if self.model and not (self._settings.api or self.dialect.unloads_models):
                await self.get_ready_for_chat(Request.asking("."))
        except (*UNKNOWN_SHAPE, ValueError, EngineError) as cause:
            problem = f"doesn't answer as {self._settings.backend} does; check --backend"
            error = cause if isinstance(cause, EngineError) else EngineError(problem, "setup")
            del self._tasks["connect"]
            self.fail(error, error.detail)  # a probe holds no user's text
            raise error from None
        self.down = False

    async def _read_info(self) -> None:
        info = await self.dialect.inspect(self.model or None)
        self.model = info.chosen(self.model)
        if not (self.model or self._settings.api):  # whose requests name their own
            raise needs_model(info)
        self.info, limits = info, (self._settings.backend_slots, info.slots)
        self.cache.slots = min(filter(None, limits), default=self.profile.slots)
        await self._look(0)

    async def _learn(self, call: Call) -> None:
        # A service would bill a probe, or act on it.
        is_free = self.has_safe_options and not await self.dialect.is_hosted(call.model)
        try:
            with self.using(call):
                await self._load(call)
                if self.dialect.unloads_models:  # only now does it tell its context
                    await self._read_info()
                await self.template.learn(call.model, is_free)
        except UNKNOWN_SHAPE:
            raise EngineError("sent an answer of an unknown shape") from None
