"""Planning for a key costs processor time, which replies need too when there are many typists."""

import asyncio
import math
import time

_WINDOW_SECONDS = 0.25
_MANY_KEYS = 100  # a second, in all; with fewer, planning isn't what keeps the loop busy
_BUSY, _IDLE = 0.6, 0.25  # the event loop's share of a core, at which sparing starts and ends


class LoopLoad:
    """This tells whether the keys of all text boxes together keep the event loop busy."""

    def __init__(self) -> None:
        self._is_busy, self._keys = False, 0
        self._began, self._cpu_then = -math.inf, 0.0

    def count_key(self) -> bool:
        """Take note of a key, and tell whether the loop is busy."""
        self._keys += 1
        if (seconds := asyncio.get_running_loop().time() - self._began) >= _WINDOW_SECONDS:
            share = (time.thread_time() - self._cpu_then) / seconds
            has_many = self._keys / seconds > _MANY_KEYS
            self._is_busy = has_many and share > (_IDLE if self._is_busy else _BUSY)
            self._began, self._cpu_then = asyncio.get_running_loop().time(), time.thread_time()
            self._keys = 0
        return self._is_busy
