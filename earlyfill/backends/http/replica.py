"""A replica is one running engine. It knows what that is, and whether it is well."""

import asyncio
import logging
import math
import secrets
import time
from dataclasses import replace

import httpx

from ...core import Finish, Request, Text, Usage
from ...metrics import Metrics
from ...wire.chat_completions import CHAT_COMPLETIONS
from ...wire.interface import WireRequest
from .call import Call
from .dialect import Dialect, EngineInfo
from .errors import EngineError, is_busy, is_near_rate_limit, retry_after
from .pieces import PieceSizer
from .residence import Residence
from .slots import SlotPool
from .thinking import ThinkingProbe

log = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0
_LONGEST_RETRY_AFTER = 600
_UNMEASURED_SUFFIX = 32
_RATE_LIMIT_SECONDS = 60  # most limits are for a minute
_WARNING_SECONDS = 600  # between two warnings that the slots are the limit
_CHECK_SECONDS = 1  # between two pings, however often /healthz is asked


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
        self.system, self.affinity_header = settings.system_prompt, settings.affinity_header
        self.model = settings.model if "model" in settings.model_fields_set else ""
        self.info: EngineInfo | None = None
        self.system_prefix_tokens, self.turn_suffix_tokens = 0, _UNMEASURED_SUFFIX
        slots = settings.backend_slots or self.profile.slots
        self.slots = SlotPool(slots, self.profile.cache_per_slot)
        self.residence = Residence(dialect, self.slots.lose_cache)
        self.pieces = PieceSizer(is_unhurried=settings.serves_one_program)
        # One person needs no cache of their own, and would lose it at each launch.
        self.salts_cache = self.profile.salts_cache and not settings.serves_one_program
        self.down = False  # from a failure until it answers again
        self.shows_reuse = self.profile.shows_reuse  # or a later version has been seen to
        self.backing_off = Backoff()
        self.thinking = ThinkingProbe(dialect, self.system, settings.backend_timeout)
        self.has_safe_options = CHAT_COMPLETIONS.is_safe_early(settings.backend_options)
        dialect.after_reply, dialect.client.on_answer = self.thinking.after_reply, self._note_answer
        self._rate_limited_until = -math.inf
        self._checked = self._warned = -math.inf
        self._connecting: asyncio.Task[None] | None = None

    async def connect(self) -> None:
        """Inspect it at first, and after a failure, as it may have restarted as something else."""
        if not self._connecting:
            self._connecting = asyncio.create_task(self._inspect())
            self._connecting.add_done_callback(lambda task: task.cancelled() or task.exception())
        await asyncio.shield(self._connecting)

    def model_for(self, request: Request) -> str:
        if isinstance(request, WireRequest):
            return str(request.body.get("model"))
        return request.model or self.model

    def cache_name(self, request: Request) -> str:
        return self.dialect.cache_name(self.model_for(request))

    async def complete(self, call: Call) -> Finish:
        with self.residence.using(call):
            return await self.dialect.complete(call)

    def takes_unsent_text(self, model: str, is_hosted: bool) -> bool:
        """A third party gets none until the operator sets a mode, and none that it would act on."""
        is_allowed = not is_hosted or "mode" in self._settings.model_fields_set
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
        if not self.down and time.monotonic() - self._checked > _CHECK_SECONDS:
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
        self.slots.preempt_all()

    def fail(self, error: EngineError, detail: str = "") -> None:
        if not self.down:
            log.warning("The engine at %s %s %s", self.name, str(error), detail)
        self.down = True
        self.slots.lose_cache()  # it may come back as a new process
        self.backing_off.extend()
        if self._connecting and self._connecting.done():
            self._connecting = None

    def warn_of_slots(self) -> None:
        if time.monotonic() - self._warned > _WARNING_SECONDS:
            self._warned = time.monotonic()
            log.warning(
                "Speculation was refused, since all %d slots of %s are in use. "
                "If the engine serves more requests at once, raise --backend-slots.",
                self.slots.count,
                self.name,
            )

    async def close(self) -> None:
        for task in filter(None, (self._connecting, self.thinking.running)):
            task.cancel()
        self.residence.close()
        await self.dialect.client.close()

    def _note_answer(self, answer: httpx.Response) -> None:
        """What is left of a service's rate limit is kept for real messages."""
        if (is_near := is_near_rate_limit(answer.headers)) is not None:
            self._rate_limited_until = time.monotonic() + _RATE_LIMIT_SECONDS * is_near
        if is_busy(answer.status_code):
            self.make_room(retry_after(answer.headers))

    async def _inspect(self) -> None:
        try:
            info = await self.dialect.inspect(self.model or None)
            self.model = info.chosen(self.model)
            if not (self.model or self._settings.api):  # whose requests name their own
                raise needs_model(info)
            if self.model and not self._settings.serves_one_program:  # a probe displaces a cache
                await self._run_probes(info)
        except (AttributeError, LookupError, TypeError, ValueError):
            problem = f"doesn't answer as {self._settings.backend} does; check --backend"
            self._fail_to_connect(EngineError(problem, "setup"))
        except EngineError as error:
            self._fail_to_connect(error)
        else:
            self.info, self.down = info, False
            limits = self._settings.backend_slots, info.slots
            self.slots.count = min(filter(None, limits), default=self.profile.slots)

    async def _run_probes(self, info: EngineInfo) -> None:
        # A service would bill a probe, or act on it.
        is_free = self.has_safe_options and not await self.dialect.is_hosted(self.model)
        if is_free and not self.info:
            await self._measure_template()
        if (info.slots or 0) > 1 and not self._settings.prefill_url:
            await self._check_idle_slots()  # phase splitting has to name its slots
        if is_free:
            await self.thinking.at_connect(self.model)
        if self._settings.uses_prefixes:
            await self._check_for_echo()

    def _fail_to_connect(self, error: EngineError) -> None:
        self._connecting = None
        self.fail(error, error.detail)  # a probe holds no user's text
        raise error

    def _probe(self, text: str, prefix: str = "") -> Call:
        call = Call(self.model, Request.asking(text, self.system), slot=0).as_warm_up()
        return replace(call, request=replace(call.request, reply_prefix=prefix))

    async def _usage_of(self, probe: Call) -> Usage:
        try:
            return (await self.dialect.complete(probe)).usage
        except EngineError as error:
            if error.kind in ("setup", "down"):
                raise
            return Usage()  # replies may work all the same

    async def _check_for_echo(self) -> None:
        """Some versions of llama-server send a reply's prefix back, and some don't."""
        events = self.dialect.stream(self._probe("a", prefix="Zq7:"))
        text = "".join([each.text async for each in events if isinstance(each, Text)])
        self.dialect.echoes_prefix = text.startswith("Zq7:")

    async def _check_idle_slots(self) -> None:
        """With one cache for all slots, llama-server moves the idle ones out to its RAM cache.

        Only a request that names no slot brings one back.
        """
        if not self.profile.cache_per_slot:
            return
        self.dialect.names_slots = True
        usages = [await self._usage_of(replace(self._probe("a"), slot=each)) for each in (0, 1, 0)]
        if usages[-1].reused_tokens == 0:
            self.dialect.names_slots = False
            log.warning("%s clears idle slots. Start it with -np, so that they stay.", self.name)

    async def _measure_template(self) -> None:
        """Cache the system prompt, and learn how many tokens the template puts around a text."""
        first = await self._usage_of(self._probe("a"))
        second = await self._usage_of(self._probe(f"~{secrets.token_hex(4)}"))
        if first.prompt_tokens and second.reused_tokens:
            # One less, in case someone else's message also began with that sign.
            self.system_prefix_tokens = second.reused_tokens - 1
            self.turn_suffix_tokens = first.prompt_tokens - 1 - self.system_prefix_tokens
