"""The services are what all conversations share."""

import asyncio
import logging
from dataclasses import dataclass

from ..limits import Replies
from ..speculation.speculator import Speculator
from .client_state import ClientState
from .debounce import Debounce
from .hooks import HookEvent, Hooks
from .stores.interface import Store, StoredTurn

log = logging.getLogger(__name__)

_STORE_SECONDS = 1


@dataclass
class Services:
    speculator: Speculator
    store: Store
    hooks: Hooks

    def __post_init__(self) -> None:
        self.settings, self.backend = self.speculator.settings, self.speculator.backend
        self.metrics, self.replies = self.backend.metrics, Replies(self.settings)
        self.debounce = Debounce()

    async def is_ready(self) -> bool:
        """Tell whether a turn could be written and saved."""
        is_open = not self.replies.is_draining and await self._can_write()
        return is_open and await self.backend.is_ready()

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
