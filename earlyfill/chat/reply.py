"""A reply takes a submitted message through the hooks and the backend to a finished turn."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import aclosing
from dataclasses import replace
from io import StringIO
from typing import NamedTuple

from ..backends.parser import split_unopened
from ..core import Finish, Reasoning, Request, Text
from ..errors import EarlyfillError
from ..speculation.box import TextBox
from .client_state import ClientState, Notice, ReplyPiece
from .history import History
from .prompt import build_request, fitted, halved, turns_in
from .retrieval import Retrieval
from .services import Services
from .stores.interface import StoredTurn

_ONLY_A_TOOL_CALL = "The model answered with a call to a tool, which this chat can't run."


class SentMessage(NamedTuple):
    id: str
    text: str
    replaces: str | None = None
    reply_prefix: str | None = None


class Reply:
    """A reply outlives connections: whoever follows it gets it from the start."""

    def __init__(self, message: SentMessage, position: int, client: ClientState) -> None:
        self.message, self.position, self.client = message, position, client
        self._cancelled: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._discarded: EarlyfillError | None = None
        self._written = {Reasoning: StringIO(), Text: StringIO()}
        self._follower: Callable[[Notice], None] | None = None
        self._submitted = time.perf_counter()
        self._first_token_ms: float | None = None

    def follow(self, send: Callable[[Notice], None]) -> None:
        if self._follower is None:  # a second replay would make the pieces add up wrongly
            self._follower = send
            for piece in pieces(self.message.id, *self._texts()):
                send(piece)

    def unfollow(self) -> None:
        self._follower = None

    def send(self, notice: Notice) -> None:
        if self._follower:
            self._follower(notice)

    def cancel(self, discard: EarlyfillError | None = None) -> None:
        """With `discard`, the reply fails with that error and so is not stored."""
        if not self._cancelled.done():
            self._discarded = discard
            self._cancelled.set_result(None)

    async def write(
        self, history: History, box: TextBox, services: Services, early: Retrieval | None
    ) -> StoredTurn:
        """`early` is what was asked of the context hook during the typing."""
        hooks, text, context = services.hooks, self.message.text, ""
        if hooks.check_submit:
            await hooks.check(history.event(self.position, text))
        if hooks.context:
            context = await (early or Retrieval(hooks)).exact(history.event(self.position, text))
        prefix = self.message.reply_prefix
        request = build_request(self.client, history, self.position, context, text, prefix)
        limit = services.backend.info.context_tokens
        request = await fitted(request, box.session, limit, urgent=True)
        while True:
            try:
                return self._turn(await self._stream(box, request), request, context)
            except EarlyfillError as error:
                if error.code == "too_long" and turns_in(request):
                    request = halved(request)  # a remote engine's count was only estimated
                elif error.code == "too_long" and len(context) > len(text):
                    advice = "The documents for this message are too long for the model."
                    raise EarlyfillError("context_error", advice) from None
                else:
                    raise

    async def _stream(self, box: TextBox, request: Request) -> Finish:
        async with aclosing(box.commit(request, self._cancelled)) as events:
            async for event in events:
                if isinstance(event, Finish):
                    return event
                if isinstance(event, Text | Reasoning):
                    if self._first_token_ms is None:
                        waited = time.perf_counter() - self._submitted
                        self._first_token_ms = round(waited * 1000, 2)
                    self._written[type(event)].write(event.text)
                    self.send(ReplyPiece(self.message.id, event))
        raise RuntimeError("the reply ended without a Finish")

    def _texts(self) -> list[str]:
        return [each.getvalue() for each in self._written.values()]

    def _turn(self, finish: Finish, request: Request, context: str) -> StoredTurn:
        if self._discarded:
            raise self._discarded
        reasoning, reply = self._texts()
        if finish.reason == "tool_calls" and not reply.strip():
            raise EarlyfillError("backend_error", _ONLY_A_TOOL_CALL)
        dropped = self.position - turns_in(request)
        if not (reasoning or request.reply_prefix):  # the backend may not know of the template yet
            reasoning, reply = split_unopened(reply)
        return StoredTurn(
            id=self.message.id,
            text=self.message.text,
            reply=reply,
            reason="stop" if finish.reason == "tool_calls" else finish.reason,
            stats=replace(finish.usage, first_token_ms=self._first_token_ms, dropped_turns=dropped),
            context=context,
            reasoning=reasoning,
        )


def pieces(id: str, reasoning: str, reply: str) -> Iterator[ReplyPiece]:
    """Yield what has been written, for a client that starts from nothing."""
    if reasoning:
        yield ReplyPiece(id, Reasoning(reasoning))
    if reply:
        yield ReplyPiece(id, Text(reply))
