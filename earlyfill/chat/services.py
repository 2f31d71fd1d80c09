"""The services are what all conversations share."""

import asyncio
import logging
from dataclasses import dataclass

from ..backends.interface import SessionState
from ..limits import RateLimit, Replies
from ..speculation.speculator import Speculator
from .client_state import ClientState
from .hooks import HookEvent, Hooks
from .stores.interface import Store, StoredTurn

log = logging.getLogger(__name__)

_STORE_SECONDS = 1
# Merely receiving a key takes a core from the engine for half a millisecond. So above this load
# and this many keys a second in all, clients are asked to send only when their typist pauses.
_SATURATED, _SATURATED_KEYS, _DEBOUNCE_MS = 0.8, 40, 400
_OVERLOAD_DEBOUNCE_MS = 3000  # nothing is done with the keys then, so hardly any should come


@dataclass
class Services:
    speculator: Speculator
    store: Store
    hooks: Hooks

    def __post_init__(self) -> None:
        self.settings, self.backend = self.speculator.settings, self.speculator.backend
        self.metrics, self.replies = self.backend.metrics, Replies(self.settings)
        self._keys = RateLimit(_SATURATED_KEYS, burst_seconds=1)

    async def is_ready(self) -> bool:
        """Tell whether a turn could be written and saved."""
        is_open = not self.replies.is_draining and await self._can_write()
        return is_open and await self.backend.is_ready()

    def debounce_ms(self, state: SessionState) -> int:
        """Count a key, and return the pause that its client should wait for before the next."""
        many_keys = not self._keys.allows()
        if state.is_overloaded:
            return _OVERLOAD_DEBOUNCE_MS
        return _DEBOUNCE_MS if many_keys and state.load > _SATURATED else 0

    def announce(self, identity: HookEvent, client: ClientState, turn: StoredTurn) -> None:
        """A turn is stored: count it, log it without its text, and tell the application."""
        mode, stats = client.mode, turn.stats
        self.metrics.count_turn(mode, turn.reason, stats)
        if client.is_held_out is not None and stats.first_token_ms is not None:
            useful = (stats.speculative_tokens or 0) - (stats.wasted_tokens or 0)
            self.metrics.comparison.add(
                stats.first_token_ms / 1000,
                is_held_out=client.is_held_out,
                was_early=useful > 0 or stats.adoption in ("whole", "part"),
            )
        about = {"conversation": identity["conversation"], "mode": mode, "reason": turn.reason}
        figures = {name: value for name, value in vars(stats).items() if value is not None}
        log.info("Finished a turn", extra=about | figures)
        self.hooks.report_turn(identity | turn.model_dump(exclude={"context", "reasoning"}))

    async def _can_write(self) -> bool:
        try:
            async with asyncio.timeout(_STORE_SECONDS):
                await self.store.check()
        except Exception:
            return False
        return True
