"""One running engine: what it is, whether it is well, and who is using its slots."""

import asyncio
import logging
import math
import random
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from ...core.request import build_chat
from ...settings import Settings
from ..interface import Sampling
from .dialects.interface import Call, Dialect, End, EngineInfo, Piece
from .http import EngineError

log = logging.getLogger(__name__)

ONE_TOKEN = Sampling(max_tokens=1, temperature=0, top_p=None, seed=0)

_ACTIVE_SECONDS = 20  # after a key or a reply, a conversation counts as needing a slot
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0
_UNMEASURED_CLOSING = 32
_CHECK_SECONDS = 1  # between two knocks, however often /healthz is asked


@dataclass(eq=False)
class SlotLease:
    """A conversation, as its replica sees it."""

    give_way: Callable[[], None]
    seen: float = 0
    slot: int | None = None
    replying: bool = False
    speculating: bool = False

    @property
    def is_active(self) -> bool:
        return self.replying or self.speculating or time.monotonic() - self.seen < _ACTIVE_SECONDS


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


class Replica:
    def __init__(self, dialect: Dialect, settings: Settings) -> None:
        self.dialect = dialect
        self.name = dialect.http.name
        self.model = settings.model if "model" in settings.model_fields_set else ""
        self.facts: EngineInfo | None = None
        self.opening_tokens, self.closing_tokens = 0, _UNMEASURED_CLOSING
        self.occupants: set[SlotLease] = set()
        self.down = False  # from a failure until it answers again
        self.backing_off = Backoff()
        self._settings = settings
        self._checked = -math.inf
        self._connecting: asyncio.Task[None] | None = None

    @property
    def slots(self) -> int:
        asked, real = self._settings.backend_slots, self.facts and self.facts.slots
        return min(asked, real) if asked and real else asked or real or 1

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
                await self.dialect.http.knock()
            except EngineError as error:
                self.fail(error)

    def fail(self, error: EngineError) -> None:
        if not self.down:
            log.warning("The engine at %s %s", self.name, error)
        self.down = True
        self.backing_off.extend()
        if self._connecting and self._connecting.done():
            self._connecting = None

    async def close(self) -> None:
        if self._connecting:
            self._connecting.cancel()
        await self.dialect.http.close()

    def has_room(self, occupant: SlotLease | None = None) -> bool:
        """Where each slot caches one prompt, everyone who is active needs one of their own."""
        others = self.occupants - {occupant}
        if self.dialect.cache_per_slot:
            return sum(each.is_active for each in others) < self.slots
        return sum(each.replying or each.speculating for each in others) < self.slots

    def seat(self, occupant: SlotLease) -> None:
        """Give it the slot that it has, an empty one, or the longest idle. None if all reply."""
        if occupant.slot is not None and occupant.slot < self.slots:
            return
        occupant.slot = None
        holders = {each.slot: each for each in self.occupants if each.slot is not None}
        if empty := [slot for slot in range(self.slots) if slot not in holders]:
            # At random, so that two replicas of earlyfill don't both pick the first.
            occupant.slot = random.choice(empty)
        elif movable := [each for each in holders.values() if not each.replying]:
            idlest = min(movable, key=lambda each: (each.speculating, each.seen))
            idlest.give_way()
            occupant.slot, idlest.slot = idlest.slot, None

    async def _inspect(self) -> None:
        try:
            facts = await self.dialect.inspect(self.model or None)
            if not self.model and len(facts.models) != 1:
                raise EngineError(
                    f"needs a --model; it has {', '.join(facts.models[:9]) or 'none'}"
                )
            self.model = self.model or facts.models[0]
            is_billed = self._settings.backend == "openai" and self._settings.mode == "off"
            if not (self.facts or is_billed):
                await self._measure_template()
            if self._settings.uses_prefixes:
                await self._check_for_echo()
        except (AttributeError, LookupError, TypeError, ValueError):
            self._fail_to_connect(EngineError(f"doesn't answer as {self._settings.backend} does"))
        except EngineError as error:
            self._fail_to_connect(EngineError(f"{error} {error.detail}".strip()))
        else:
            self.facts, self.down = facts, False

    def _fail_to_connect(self, error: EngineError) -> None:
        self._connecting = None
        self.fail(error)
        raise error

    async def _check_for_echo(self) -> None:
        """Some versions of llama-server send a reply's prefix back, and some don't."""
        chat = build_chat(self._settings.system_prompt, (), "a")
        call = Call(self.model, chat, replace(ONE_TOKEN, prefix="Zq7:"), slot=0)
        pieces = [each.text async for each in self.dialect.stream(call) if isinstance(each, Piece)]
        self.dialect.echoes_prefix = "".join(pieces).startswith("Zq7:")

    async def _measure_template(self) -> None:
        """Caches the system prompt, and learns how many tokens the template puts around a text."""
        system, ends = self._settings.system_prompt, []
        for text in ("a", f"~{secrets.token_hex(4)}"):
            call = Call(self.model, build_chat(system, (), text), ONE_TOKEN, slot=0)
            ends += [each async for each in self.dialect.stream(call) if isinstance(each, End)]
        if ends[0].prompt_tokens and ends[1].reused_tokens:
            # One less, in case someone else's message also began with that sign.
            self.opening_tokens = ends[1].reused_tokens - 1
            self.closing_tokens = ends[0].prompt_tokens - 1 - self.opening_tokens
