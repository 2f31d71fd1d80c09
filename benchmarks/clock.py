"""This module runs an event loop on a fake clock, so that sleeping takes no real time."""

import asyncio
import selectors
import types
from collections.abc import Coroutine
from typing import Any, TypeVar
from unittest import mock

T = TypeVar("T")


class _SkippingSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout: float | None = None) -> list[Any]:
        assert timeout is not None, "every task is waiting, and no timer is set"
        self.now += timeout
        return super().select(0)


class _FakeClockLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self._clock = _SkippingSelector()
        super().__init__(self._clock)

    def time(self) -> float:
        return self._clock.now


def run_on_fake_clock(coroutine: Coroutine[Any, Any, T]) -> T:
    loop = _FakeClockLoop()
    with (
        mock.patch("asyncio_throttle.throttler.time", types.SimpleNamespace(monotonic=loop.time)),
        asyncio.Runner(loop_factory=lambda: loop) as runner,
    ):
        return runner.run(coroutine)
