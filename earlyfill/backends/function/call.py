"""A call is one run of the host's function, with its wait for the submit and its faults."""

import asyncio
import logging
from contextlib import aclosing
from dataclasses import asdict, replace

from pydantic import TypeAdapter

from ...core import Finish, Piece, Reasoning, Request, Text, ToolCall, Verbatim
from ...stop_filter import StopFilter
from ...text import well_formed
from ..interface import Control, Function

log = logging.getLogger(__name__)

_DRAFT_CHARS, _REPLY_CHARS = 32_000, 1_000_000  # a draft waits at the first; a reply fails
_EVENT_CHARS = 16  # what an event of the host's own type counts for
_FINISH = TypeAdapter(Finish)


class Call:
    """A call has a task of its own, so that a function that hangs can be left behind."""

    def __init__(
        self,
        function: Function,
        request: Request,
        control: Control,
        timeout: float,
        is_verbatim: bool,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self.result: asyncio.Future[Finish | None] = self._loop.create_future()  # None: it failed
        self.control, self._timeout, self.is_verbatim = control, timeout, is_verbatim
        self.error: Exception | None = None  # the function's own, if that is to be raised
        self._filter = StopFilter(request.sampling.stop, request.reply_prefix)
        self._finish, self._chars = Finish(), 0
        # From its start, and from each return of `submitted`, until it next yields.
        self._may_be_acting = True
        self._timer: asyncio.TimerHandle | None = None
        control.submitted.add_done_callback(lambda _: self._restart_timer())
        control.cancelled.add_done_callback(lambda _: self._stop())
        request = replace(request, _wait_for_submit=self._wait_for_submit)
        self.task = asyncio.create_task(self._run(function, request))

    def end(self, result: Finish | None) -> None:
        if not self.result.done():
            self.result.set_result(result)
            self._restart_timer()
            if asyncio.current_task() is not self.task:
                self.task.cancel()
            if not result:
                self.control.give_up()  # so that a submit runs it again

    async def _wait_for_submit(self) -> None:
        try:
            await self.control.wait_for(self.control.submitted)
        finally:
            # If the function's own timeout ends this wait, its reply is one that no submit causes.
            self.control.give_up()
        if not self.control.submitted.done():
            raise asyncio.CancelledError  # also in a task that the function started
        self._may_be_acting = True

    async def _run(self, function: Function, request: Request) -> None:
        try:
            async with aclosing(function(request)) as items:
                async for item in items:
                    if self.result.done() or self.control.cancelled.done():
                        self._finish = Finish("cancelled")
                        break
                    self._may_be_acting = False
                    self._receive(item)
                    await asyncio.sleep(0)  # a function that never waits would stall everyone
                    if self.control.unread > _DRAFT_CHARS:
                        await self.control.wait_for_reader()
                        self._restart_timer()
        except BaseException as error:  # even SystemExit is one user's problem
            if self.is_verbatim and isinstance(error, Exception) and self.control.submitted.done():
                self.error = error
            elif self.control.submitted.done() and not self.result.done():
                log.exception("The backend function failed")
            elif not self.result.done():  # its message may quote unsent text
                log.debug("The backend function failed on a draft: %s", type(error).__name__)
            self.end(None)
        else:
            if rest := self._filter.flush():
                self._emit(Text(rest), rest)
            is_cut = self._filter.stopped and self._finish.reason != "cancelled"
            self.end(replace(self._finish, reason="stop") if is_cut else self._finish)

    def _receive(self, item: object) -> None:
        match item:
            case _ if self.is_verbatim:
                self._emit(Verbatim(item), item if isinstance(item, str) else "." * _EVENT_CHARS)
                self._restart_timer()
                return
            case Finish():  # checked, since it will be stored
                self._finish = _FINISH.validate_python(asdict(item))
                return
            case ToolCall():
                self._finish, text = replace(self._finish, reason="tool_calls"), repr(item)
                self._emit(item, text)
            case Reasoning(str(text)):
                self._filter.note_reasoning()
                self._emit(Reasoning(well_formed(text)), text)
            case str(text) | Text(str(text)):
                # After a stop string it still runs to its end, so that no side effect is lost.
                if safe := self._filter.push(well_formed(text)):
                    self._emit(Text(safe), safe)
                if text and self._finish.reason == "tool_calls":  # it ran the tool itself
                    self._finish = replace(self._finish, reason="stop")
            case _:
                raise TypeError(f"it yielded a {type(item).__name__}, and not text or an event")
        self._chars += len(text)
        if self._chars > _REPLY_CHARS:
            raise ValueError(f"its reply is over {_REPLY_CHARS:,} characters")
        if text:
            self._restart_timer()

    def _emit(self, piece: Piece, text: str) -> None:
        self.control.count_token()
        self.control.emit(piece, len(text) or 1)

    def _stop(self) -> None:
        """A sent message's side effect is neither skipped nor cut in half."""
        if not (self.control.submitted.done() and self._may_be_acting):
            self.end(Finish("cancelled"))

    def _restart_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self.control.submitted.done() and not self.result.done():
            self._timer = self._loop.call_later(self._timeout, self._time_out)

    def _time_out(self) -> None:
        if self.control.unread > _DRAFT_CHARS:  # it is the reader that is slow
            return
        log.warning("The backend function was silent for longer than --backend-timeout")
        self.end(None)
