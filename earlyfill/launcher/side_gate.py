"""On an engine with one slot, a request for a title would push the warmed prefix out."""

import asyncio

_GAP_SECONDS = 2  # by then, a message that doesn't wait for its title has come
_TOOL_SECONDS = 10  # after so long between two steps, the program may be waiting for the title
_HOLD_SECONDS = 240  # clients commonly give up after five minutes


class SideGate:
    """It holds side requests that come with the first message, until that message's turn is over.

    Let go at the first reply, they would only make the next tool step compute the prefix again.
    """

    def __init__(self, waits_for_side: bool) -> None:
        self.waits_for_side = waits_for_side  # the program does, so holding one would be in vain
        self._loop = asyncio.get_running_loop()
        self._has_message, self._is_open = self._loop.create_future(), self._loop.create_future()
        self._has_reply = False
        self._early: dict[object, float] = {}  # when each came, of those before the message
        self._opening: asyncio.TimerHandle | None = None

    def note_side(self, request: object) -> None:
        if not self._has_message.done():
            self._early[request] = self._loop.time()

    async def hold(self, hang_up: asyncio.Future[None]) -> None:
        if self.waits_for_side or self._has_reply:
            return
        for event, seconds in ((self._has_message, _GAP_SECONDS), (self._is_open, _HOLD_SECONDS)):
            await asyncio.wait([event, hang_up], timeout=seconds, return_when="FIRST_COMPLETED")
            if not event.done():
                return

    def end_side(self, request: object) -> None:
        if (came_at := self._early.pop(request, None)) and not self._has_message.done():
            self.waits_for_side |= self._loop.time() - came_at >= _GAP_SECONDS

    def note_step(self) -> None:
        """The message has come, or a later request of its turn."""
        if not self._has_message.done():
            self._has_message.set_result(None)
            self.waits_for_side &= not self._early
        if self._opening:
            self._opening.cancel()

    def end_step(self, calls_tool: bool) -> None:
        self._has_reply = True
        if not self._is_open.done():
            self._opening = self._loop.call_later(_TOOL_SECONDS * calls_tool, self._open)

    def _open(self) -> None:
        if not self._is_open.done():
            self._is_open.set_result(None)
