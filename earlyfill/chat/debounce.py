"""This module caps what typing costs the replies that are computed on the same cores.

A key takes about two milliseconds, from its frame to its tokens. A pass stalls for that long, since
it needs every core, or on a GPU the interpreter. Dropping the key would save only half of that, so
its client is asked not to send it.
"""

import time
from collections.abc import Callable

from ..backends.interface import SessionState
from ..limits import RateLimit

_KEYS_PER_SECOND, _BURST_SECONDS = 6, 3  # from all clients together
_PAUSES_MS = (400, 1000, 3000)


class Debounce:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._keys = RateLimit(_KEYS_PER_SECOND, _BURST_SECONDS, clock)
        self._last_client = 0

    def count_key(self, client: int, state: SessionState, asked_ms: int) -> int:
        """Return the pause that a key's client should wait for, given the last one asked of it."""
        if state.is_overloaded:  # nothing is done with the keys then, so hardly any should come
            return _PAUSES_MS[-1]
        # The planner's own pace is enough for one typist, who would lose drafts by pausing.
        is_alone, self._last_client = client == self._last_client, client
        if is_alone or not state.delays_replies or self._keys.allows():
            return asked_ms
        return next((each for each in _PAUSES_MS if each > asked_ms), asked_ms)
