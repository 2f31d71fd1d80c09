"""One running engine: what it is, and whether it is well."""

import asyncio
import logging
import math
import secrets
import time
from dataclasses import replace

from ...core import Request, Text
from ...settings import Settings
from .dialects.interface import Call, Dialect, EngineInfo, warm_up_for
from .http import EngineError
from .slots import Slots

log = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0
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

    def extend(self) -> None:
        self._seconds = min(2 * self._seconds or _FIRST_PAUSE, _LONGEST_PAUSE)
        self._until = time.monotonic() + self._seconds

    def end(self) -> None:
        self._seconds = self._until = 0


def needs_model(info: EngineInfo) -> EngineError:
    return EngineError(f"needs a --model; it has {', '.join(info.models[:9]) or 'none'}", 400)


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
        self._settings = settings
        self._checked = self._warned = -math.inf
        self._connecting: asyncio.Task[None] | None = None

    async def connect(self) -> None:
        """At first, and again after a failure, since it may have restarted as something else."""
        if not self._connecting:
            self._connecting = asyncio.create_task(self._inspect())
            self._connecting.add_done_callback(lambda task: task.cancelled() or task.exception())
        await asyncio.shield(self._connecting)

    async def check(self) -> None:
        """Notices that the engine has gone, so that it takes no failed reply to find out."""
        if not self.down and time.monotonic() - self._checked > _CHECK_SECONDS:
            self._checked = time.monotonic()
            try:
                await self.dialect.http.ping()
            except EngineError as error:
                self.fail(error)

    def fail(self, error: EngineError) -> None:
        if not self.down:
            log.warning("The engine at %s %s", self.name, error)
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
        if self._connecting:
            self._connecting.cancel()
        await self.dialect.http.close()

    async def _inspect(self) -> None:
        try:
            info = await self.dialect.inspect(self.model or None)
            if len(info.models) == 1:
                self.model = self.model or info.models[0]
            if not (self.model or self._settings.api):  # whose requests name their own
                raise needs_model(info)
            # A service bills a probe, and an application's prompts aren't the ones probed.
            is_waste = self.dialect.is_service and (
                self._settings.api or self._settings.mode == "off"
            )
            if self.model and not (self.info or is_waste):
                await self._measure_template()
            if self.model and self._settings.uses_prefixes:
                await self._check_for_echo()
        except (AttributeError, LookupError, TypeError, ValueError):
            self._fail_to_connect(EngineError(f"doesn't answer as {self._settings.backend} does"))
        except EngineError as error:
            self._fail_to_connect(EngineError(f"{error} {error.detail}".strip()))
        else:
            self.info, self.down = info, False
            limits = self._settings.backend_slots, info.slots
            self.slots.count = min(filter(None, limits), default=self._default_slots)

    def _fail_to_connect(self, error: EngineError) -> None:
        self._connecting = None
        self.fail(error)
        raise error

    def _probe(self, text: str, prefix: str = "") -> Call:
        request = warm_up_for(Request.asking(text, self._settings.system_prompt))
        return Call(self.model, replace(request, reply_prefix=prefix), slot=0)

    async def _check_for_echo(self) -> None:
        """Some versions of llama-server send a reply's prefix back, and some don't."""
        events = self.dialect.stream(self._probe("a", prefix="Zq7:"))
        text = "".join([each.text async for each in events if isinstance(each, Text)])
        self.dialect.echoes_prefix = text.startswith("Zq7:")

    async def _measure_template(self) -> None:
        """Caches the system prompt, and learns how many tokens the template puts around a text."""
        first = (await self.dialect.complete(self._probe("a"))).usage
        second = (await self.dialect.complete(self._probe(f"~{secrets.token_hex(4)}"))).usage
        if first.prompt_tokens and second.reused_tokens:
            # One less, in case someone else's message also began with that sign.
            self.system_prefix_tokens = second.reused_tokens - 1
            self.turn_suffix_tokens = first.prompt_tokens - 1 - self.system_prefix_tokens
