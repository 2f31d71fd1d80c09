"""This module watches which models an engine has in memory, since a cache goes with its model."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cachetools import LRUCache

from ...core import Request
from ...wire.interface import Json
from .call import Call
from .dialect import Dialect, LoadedModel
from .errors import EngineError

_FRESH_SECONDS = 1
_SETTLE_SECONDS = 0.5  # an engine takes note of a request's end a moment after we do


class Residence:
    def __init__(self, dialect: Dialect, lose_cache: Callable[[str], None]) -> None:
        self._dialect, self._lose_cache = dialect, lose_cache
        self._loaded: dict[str, LoadedModel] | None = None  # None if the engine doesn't say
        self._fit_together: set[frozenset[str]] = set()
        self._own_contexts: dict[str, int | None] = {}  # as our own requests have loaded them
        self._own_options: LRUCache[str, Json] = LRUCache(64)
        self._used: set[str] = set()  # by us, since the last look
        self._in_flight, self._looked_at = 0, -math.inf
        self._looking: asyncio.Task[None] | None = None
        self._settling: asyncio.TimerHandle | None = None

    async def admits(self, model: str, request: Request, may_load: bool) -> bool:
        """Tell whether an early request is sure to push no model out of memory."""
        if time.monotonic() - self._looked_at > _FRESH_SECONDS:
            await asyncio.shield(self._start_looking())
        name = self._dialect.cache_name(model)
        if self._loaded is None:
            return True
        if loaded := self._loaded.get(name):  # with other options, it would be loaded again
            options = self._dialect.load_options(request)
            if self._own_contexts.get(name, -1) == loaded.context:  # so it is as we have loaded it
                return options == self._own_options.get(name)
            is_unseen = name not in self._own_contexts
            return options.get("num_ctx", loaded.context if is_unseen else -1) == loaded.context
        together = {name, *self._loaded}
        return may_load and (not self._loaded or any(map(together.issubset, self._fit_together)))

    def is_unloaded(self, name: str) -> bool:
        return self._loaded is not None and name not in self._loaded

    @contextmanager
    def using(self, call: Call) -> Iterator[None]:
        """Mark a request of ours, so that what it changes isn't taken for another client's work."""
        self._in_flight += 1
        self._used.add(name := self._dialect.cache_name(call.model))
        self._own_options[name] = self._dialect.load_options(call.request)
        try:
            yield
        finally:
            self._in_flight -= 1
            self._used.add(name)
            if self._settling:
                self._settling.cancel()
            if self._dialect.unloads_models and self._dialect.settings.mode != "off":
                loop = asyncio.get_running_loop()
                self._settling = loop.call_later(_SETTLE_SECONDS, self._start_looking)
            else:
                self._used.clear()

    def close(self) -> None:
        for each in (self._settling, self._looking):
            if each:
                each.cancel()

    def _start_looking(self) -> asyncio.Task[None]:
        if not self._looking or self._looking.done():
            self._looking = asyncio.create_task(self._look())
        return self._looking

    async def _look(self) -> None:
        try:
            loaded = await self._dialect.loaded_models()
        except (EngineError, AttributeError, LookupError, TypeError):
            loaded = None
        before, self._loaded, self._looked_at = self._loaded or {}, loaded, time.monotonic()
        if loaded is None:
            return
        for name in {*before, *self._used}:
            if name in loaded and name in self._used:
                self._own_contexts[name] = loaded[name].context
            elif name not in loaded or loaded[name] != before[name]:
                self._lose_cache(name)  # it was unloaded, or another client has used it
        self._fit_together.add(frozenset(loaded))
        is_settling = self._settling and self._settling.when() > asyncio.get_running_loop().time()
        if not (self._in_flight or is_settling):
            self._used.clear()
