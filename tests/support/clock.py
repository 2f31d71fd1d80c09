"""An event loop on a fake clock: sleeping takes no real time."""

import asyncio
import selectors
import types
from unittest import mock


class _SkippingSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "every task is waiting, and no timer is set"
        self.now += timeout
        return super().select(0)


def run_on_fake_clock(coroutine):
    selector = _SkippingSelector()
    loop = asyncio.SelectorEventLoop(selector)
    loop.time = lambda: selector.now
    with (
        mock.patch("asyncio_throttle.throttler.time", types.SimpleNamespace(monotonic=loop.time)),
        asyncio.Runner(loop_factory=lambda: loop) as runner,
    ):
        return runner.run(coroutine)
