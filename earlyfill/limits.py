"""These limits on rates, connections and replies serve both the chat and the proxy."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

from .errors import ClosingError, EarlyfillError
from .settings import Settings

_BURST_SECONDS = 10  # a stalled network delivers many seconds of keys at once


class RateLimit:
    """This is a token bucket."""

    def __init__(
        self,
        per_second: float,
        burst_seconds: float = _BURST_SECONDS,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._per_second, self._clock = per_second, clock
        self._left = self._burst = per_second * burst_seconds
        self._counted = clock()

    def allows(self, cost: int = 1) -> bool:
        before, self._counted = self._counted, self._clock()
        self._left = min(self._burst, self._left + (self._counted - before) * self._per_second)
        allowed = self._left >= cost
        self._left -= allowed * cost
        return allowed


class ConnectionLimit:
    """This counts connections by a key, such as their user."""

    def __init__(self, limit: int, code: str, refusal: str) -> None:
        self.open: Counter[str] = Counter()
        self._limit, self._code, self._refusal = limit, code, refusal

    @contextmanager
    def counting(self, key: str = "") -> Iterator[None]:
        if self.open[key] >= self._limit:
            raise ClosingError(self._code, self._refusal)
        self.open[key] += 1
        try:
            yield
        finally:
            self.open[key] -= 1
            if not self.open[key]:
                del self.open[key]


class Replies:
    """This counts the replies that are running or queued, and ends them at a shutdown."""

    def __init__(self, settings: Settings) -> None:
        self.running: Counter[str] = Counter()  # by owner
        self._settings, self.is_draining = settings, False
        self._limits: set[asyncio.Timeout] = set()

    def admit(self, owner: str) -> None:
        if self.is_draining:
            raise shutting_down()
        if self.running.total() >= self._settings.max_replies:
            raise EarlyfillError("overloaded", "Too many replies are queued. Try again soon.")
        # A reply outlives its connection, so the limit on those doesn't cover this.
        if owner and self.running[owner] >= self._settings.user_connections:
            raise EarlyfillError("rate_limited", "Wait for one of your other replies to end.")
        self.running[owner] += 1

    def release(self, owner: str) -> None:
        self.running -= Counter([owner])

    @asynccontextmanager
    async def until_shutdown(self, seconds: float | None = None) -> AsyncIterator[None]:
        """Cut the work short with an EarlyfillError, once a shutdown's time is up."""
        if self.is_draining:
            raise shutting_down()
        try:
            async with asyncio.timeout(seconds) as limit:
                self._limits.add(limit)
                yield
        except TimeoutError:
            if self.is_draining:
                raise shutting_down() from None
            raise
        finally:
            self._limits.discard(limit)

    async def drain(self, seconds: float) -> None:
        """Refuse new replies, and wait for the work under `until_shutdown` to end or be cut."""
        self.is_draining, deadline = True, asyncio.get_running_loop().time() + seconds
        for limit in self._limits:
            if not limit.expired():
                limit.reschedule(deadline)
        while self._limits:  # noqa: ASYNC110
            await asyncio.sleep(0.01)


def shutting_down() -> EarlyfillError:
    return EarlyfillError("overloaded", "The server is shutting down. Try again soon.")
