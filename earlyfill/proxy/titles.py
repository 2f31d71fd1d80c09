"""With one slot, a request for a title that comes with a message would push its prefix out."""

import asyncio

# A title waits for its message briefly, and longer once the message is known not to wait for it.
_FIRST_HOLD_SECONDS, _HOLD_SECONDS = 2, 20
_FOLLOWING_SECONDS = 0.5  # a message that waits for its title comes this soon after it
_TOOL_SECONDS = 10  # after so long between two steps, the application may be waiting for the title
_TURN_SECONDS = 240  # clients commonly give up after five minutes


class Race:
    """A race is between a message that somebody sends, and the side requests that come with it."""

    def __init__(self) -> None:
        loop = asyncio.get_running_loop()
        self.has_message, self.is_over = loop.create_future(), loop.create_future()
        self.titles, self.was_held_in_vain = 0, False
        self.title_ended_at: float | None = None
        self.ending: asyncio.TimerHandle | None = None

    def end(self) -> None:
        if not self.is_over.done():
            self.is_over.set_result(None)


class TitleGate:
    """It holds a title until the message's turn is over, or a tool step would lose the cache."""

    def __init__(self) -> None:
        self.waits_for_title: bool | None = None  # whether the application does, if that is known

    async def hold(self, race: Race, is_title: bool, hang_up: asyncio.Future[None]) -> None:
        """If it isn't surely a title, it may be the message itself, and isn't held for long."""
        if self.waits_for_title:
            return
        is_long = is_title and self.waits_for_title is False
        seconds = _HOLD_SECONDS if is_long else _FIRST_HOLD_SECONDS
        await asyncio.wait(
            [race.has_message, hang_up], timeout=seconds, return_when="FIRST_COMPLETED"
        )
        if race.has_message.done():
            await asyncio.wait(
                [race.is_over, hang_up], timeout=_TURN_SECONDS, return_when="FIRST_COMPLETED"
            )
        elif hang_up.done():
            return
        elif is_long or not is_title:
            self.waits_for_title = True
        else:
            race.was_held_in_vain = True

    def begin(self, race: Race, is_side: bool) -> None:
        if is_side:
            race.titles += 1
            return
        if race.ending:
            race.ending.cancel()
        if race.has_message.done():
            return
        race.has_message.set_result(None)
        if race.titles:
            self.waits_for_title = False
        elif race.title_ended_at is not None and self.waits_for_title is None:
            if asyncio.get_running_loop().time() - race.title_ended_at > _FOLLOWING_SECONDS:
                self.waits_for_title = False
            elif race.was_held_in_vain:
                self.waits_for_title = True

    def end(self, race: Race, is_side: bool, calls_tool: bool) -> None:
        loop = asyncio.get_running_loop()
        if is_side:
            race.titles, race.title_ended_at = race.titles - 1, loop.time()
        else:
            race.ending = loop.call_later(_TOOL_SECONDS * calls_tool, race.end)
