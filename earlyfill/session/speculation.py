"""Follows the text box, and decides what to compute before the submit."""

import asyncio
import logging
from contextlib import suppress

from asyncio_throttle.throttler import Throttler

from ..backends.interface import Slot
from ..errors import EarlyfillError
from ..prompt.chat import Chat

log = logging.getLogger(__name__)

PACE_SECONDS = 0.1  # at most one prefill in this time; keys in between are coalesced
SETTLE_SECONDS = 0.5  # after this much quiet, the word being typed is prefilled too


class Speculation:
    """The work done for one unsent message."""

    def __init__(self, slot: Slot, chat: Chat) -> None:
        self._slot = slot
        self._chat = chat
        self._edited = asyncio.Event()
        self._pace = Throttler(rate_limit=1, period=PACE_SECONDS)
        self._task = asyncio.create_task(self._follow())

    def edit(self, chat: Chat) -> None:
        if chat != self._chat:
            self._chat = chat
            self._edited.set()

    def stop(self) -> None:
        self._task.cancel()

    async def _follow(self) -> None:
        while True:
            await self._pace.acquire()
            self._edited.clear()
            try:
                await self._prefill(self._chat)  # read only now, so that it is the newest
            except EarlyfillError:
                pass  # if it still applies at the submit, the user hears of it then
            except Exception as error:
                log.error("Speculation failed: %s", type(error).__name__)  # its text may be unsent
            await self._edited.wait()

    async def _prefill(self, chat: Chat) -> None:
        last = chat[-1].content[-1:]
        if last.isalnum() or last.isspace():
            await self._slot.prefill(chat, mid_word=True)
            with suppress(TimeoutError):
                async with asyncio.timeout(SETTLE_SECONDS):
                    await self._edited.wait()
                    return
        await self._slot.prefill(chat, mid_word=False)
