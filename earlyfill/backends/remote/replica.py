"""One running engine: what it is, and whether it is well."""

import asyncio
import logging
import math
import secrets
import time
from dataclasses import replace

from ...core import Finish, Piece, Request, Text, Usage
from ...settings import Settings
from ..interface import MOST_PARALLEL_DRAFTS
from .dialects.interface import Call, Dialect, Emit, EngineInfo, warm_up_for
from .errors import EngineError
from .slots import SlotLease, Slots
from .thinking import ThinkingProbe

log = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0
_LONGEST_RETRY_AFTER = 600
_UNMEASURED_SUFFIX = 32
_SERVICE_SLOTS = 64
_WARNING_SECONDS = 600  # between two warnings that the slots are the limit
_CHECK_SECONDS = 1  # between two pings, however often /healthz is asked


class Backoff:
    """Twice as long after each fault in a row."""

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
    def __init__(self, dialect: Dialect, settings: Settings) -> None:
        self.dialect = dialect
        self.name = dialect.http.name
        self.model = settings.model if "model" in settings.model_fields_set else ""
        self.info: EngineInfo | None = None
        self.system_prefix_tokens, self.turn_suffix_tokens = 0, _UNMEASURED_SUFFIX
        self._default_slots = _SERVICE_SLOTS if dialect.is_service else 1
        self.slots = Slots(settings.backend_slots or self._default_slots, dialect.cache_per_slot)
        self.down = False  # from a failure until it answers again
        self.backing_off = Backoff()
        self.thinking = ThinkingProbe(dialect, settings.system_prompt, settings.backend_timeout)
        self._settings = settings
        self._checked = self._warned = -math.inf
        self._connecting: asyncio.Task[None] | None = None

    async def connect(self) -> None:
        """At first, and again after a failure, since it may have restarted as something else."""
        if not self._connecting:
            self._connecting = asyncio.create_task(self._inspect())
            self._connecting.add_done_callback(lambda task: task.cancelled() or task.exception())
        await asyncio.shield(self._connecting)

    async def complete(self, call: Call, emit: Emit) -> Finish:
        written: list[str] = []

        def receive(piece: Piece) -> None:
            if isinstance(piece, Text):
                written.append(piece.text)
            emit(piece)

        finish = await self.dialect.complete(call, receive)
        if written:
            self.thinking.after_reply(call.model, "".join(written), finish.reason == "stop")
        return finish

    async def check(self) -> None:
        """Notices that the engine has gone, so that it takes no failed reply to find out."""
        if not self.down and time.monotonic() - self._checked > _CHECK_SECONDS:
            self._checked = time.monotonic()
            try:
                await self.dialect.http.ping()
            except EngineError as error:
                self.fail(error)

    def parallel_drafts(self, lease: SlotLease | None) -> int:
        """A slot is left free. Slots that each have their own cache would share no prefix."""
        if self.dialect.cache_per_slot and not self.dialect.is_service:
            return 1
        return max(1, min(self.slots.free_for(lease) - 1, MOST_PARALLEL_DRAFTS))

    def note(self, error: EngineError) -> None:
        """A reply has failed. What one request may have caused doesn't count against the engine."""
        if error.kind in ("setup", "down"):
            self.fail(error)
        elif error.kind == "busy":
            self.make_room(error.retry_after)

    def make_room(self, retry_after: float) -> None:
        """The engine is too busy for a reply, so all speculation on it ends."""
        self.backing_off.extend(retry_after)
        for lease in [each for each in self.slots.leases if each.speculating]:
            lease.preempt()

    def fail(self, error: EngineError, detail: str = "") -> None:
        if not self.down:
            log.warning("The engine at %s %s %s", self.name, error, detail)
        self.down = True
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
        await self.dialect.http.close()

    async def _inspect(self) -> None:
        try:
            info = await self.dialect.inspect(self.model or None)
            self.model = info.chosen(self.model)
            if not (self.model or self._settings.api):  # whose requests name their own
                raise needs_model(info)
            # A service bills a probe, and an application's prompts aren't the ones probed.
            is_waste = self.dialect.is_service and (
                self._settings.api or self._settings.mode == "off"
            )
            if self.model and not (self.info or is_waste):
                await self._measure_template()
            if self.model and (info.slots or 0) > 1 and not self._settings.prefill_url:
                await self._check_idle_slots()  # phase splitting has to name its slots
            if self.model and not is_waste:
                await self.thinking.at_connect(self.model)
            if self.model and self._settings.uses_prefixes:
                await self._check_for_echo()
        except (AttributeError, LookupError, TypeError, ValueError):
            problem = f"doesn't answer as {self._settings.backend} does; check --backend"
            self._fail_to_connect(EngineError(problem, "setup"))
        except EngineError as error:
            self._fail_to_connect(error)
        else:
            self.info, self.down = info, False
            limits = self._settings.backend_slots, info.slots
            self.slots.count = min(filter(None, limits), default=self._default_slots)

    def _fail_to_connect(self, error: EngineError) -> None:
        self._connecting = None
        self.fail(error, error.detail)  # a probe holds no user's text
        raise error

    def _probe(self, text: str, prefix: str = "") -> Call:
        request = warm_up_for(Request.asking(text, self._settings.system_prompt))
        return Call(self.model, replace(request, reply_prefix=prefix), slot=0)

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
        if not self.dialect.cache_per_slot:
            return
        self.dialect.names_slots = True
        usages = [await self._usage_of(replace(self._probe("a"), slot=each)) for each in (0, 1, 0)]
        if usages[-1].reused_tokens == 0:
            self.dialect.names_slots = False
            log.warning("%s clears idle slots. Start it with -np, so that they stay.", self.name)

    async def _measure_template(self) -> None:
        """Caches the system prompt, and learns how many tokens the template puts around a text."""
        first = await self._usage_of(self._probe("a"))
        second = await self._usage_of(self._probe(f"~{secrets.token_hex(4)}"))
        if first.prompt_tokens and second.reused_tokens:
            # One less, in case someone else's message also began with that sign.
            self.system_prefix_tokens = second.reused_tokens - 1
            self.turn_suffix_tokens = first.prompt_tokens - 1 - self.system_prefix_tokens
