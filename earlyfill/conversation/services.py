"""What all conversations share."""

import asyncio
import logging
from collections import Counter
from dataclasses import dataclass, field

from ..backends.interface import Backend
from ..core import Mode
from ..errors import EarlyfillError
from ..metrics import Metrics
from ..rate_limit import RateLimit
from ..settings import Settings
from ..speculation.load import SATURATED_KEYS
from ..speculation.shared import Shared
from .hooks import HookEvent, Hooks
from .stores.interface import Store, StoredTurn

log = logging.getLogger(__name__)

_STORE_SECONDS = 1


@dataclass
class Services:
    settings: Settings
    backend: Backend
    store: Store
    metrics: Metrics
    hooks: Hooks
    speculation: Shared = field(default_factory=Shared)
    draining: bool = False
    keys: RateLimit = field(default_factory=lambda: RateLimit(SATURATED_KEYS, burst_seconds=1))
    _replies: Counter[str] = field(default_factory=Counter)  # running or queued, by owner

    async def is_ready(self) -> bool:
        """Whether a turn could be written and saved."""
        return not self.draining and await self._can_write() and await self.backend.is_ready()

    def admit_reply(self, owner: str) -> None:
        if self.draining:
            raise EarlyfillError("overloaded", "The server is shutting down. Try again soon.")
        if self._replies.total() >= self.settings.max_replies:
            raise EarlyfillError("overloaded", "Too many replies are queued. Try again soon.")
        # A reply outlives its connection, so the limit on those doesn't cover this.
        if owner and self._replies[owner] >= self.settings.user_connections:
            raise EarlyfillError("rate_limited", "Wait for one of your other replies to end.")
        self._replies[owner] += 1

    def release_reply(self, owner: str) -> None:
        self._replies -= Counter([owner])

    def announce(self, identity: HookEvent, mode: Mode, turn: StoredTurn) -> None:
        """A turn is stored: count it, log it without its text, and tell the application."""
        self.metrics.count_turn(mode, turn.reason, turn.stats)
        about = {"conversation": identity["conversation"], "mode": mode, "reason": turn.reason}
        figures = {name: value for name, value in vars(turn.stats).items() if value is not None}
        log.info("Finished a turn", extra=about | figures)
        self.hooks.report_turn(identity | turn.model_dump(exclude={"context", "reasoning"}))

    async def _can_write(self) -> bool:
        try:
            async with asyncio.timeout(_STORE_SECONDS):
                await self.store.check()
        except Exception:
            return False
        return True
