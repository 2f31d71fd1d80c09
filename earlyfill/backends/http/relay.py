"""This module passes an application's request to the engine, and its answer back unchanged."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress

import httpx

from ...core import Finish, Verbatim
from ...wire.interface import LONGEST_WARM_UP, AnswerPiece, Json, ReportedError, WireRequest
from ..interface import DraftState
from .call import Call
from .client import Client
from .errors import UNKNOWN_SHAPE, EngineError, is_busy

_UNREAD_BYTES = 2**20  # past this, the engine has to wait for a slow client


async def relay(client: Client, request: WireRequest, body: Json, call: Call) -> Finish:
    """Whatever the engine answers to a sent request is its reply. A draft must be a proper one."""
    wire, path = request.wire, f"{request.wire.path}?{request.envelope.query}"
    control, reader = call.control, wire.reader()

    def is_sent() -> bool:
        return control is not None and control.state is DraftState.ADOPTED

    async def pass_on(answer: httpx.Response, head: AnswerPiece) -> AsyncIterator[bytes]:
        if control:
            control.emit(Verbatim(head))
        async for data in answer.aiter_bytes():
            heard()  # a comment that keeps the stream alive counts too
            if control:
                control.emit(Verbatim(AnswerPiece(data, *head[1:])), len(data))
            if is_sent():
                await asyncio.sleep(0)  # let it go out before it is parsed, and more is read
            yield data
            if control and control.unread > _UNREAD_BYTES:
                heard(is_waiting=True)
                await control.wait_for_reader()
                heard()

    async with (
        client.silence(client.relay_seconds) as heard,
        client.answer(path, body, call.headers_for(client)) as answer,
    ):
        if not answer.is_success:
            # The engine has done nothing with a draft that it refuses, maybe for a field of ours.
            is_refusal = answer.is_client_error or is_busy(answer.status_code)
            if not (control and is_sent()) or (call.is_unsent and is_refusal):
                await client.check(answer, body)
            assert control
            control.emit(Verbatim(await _whole(client, answer)))
            return Finish()
        head, pieces = AnswerPiece(b"", answer.status_code, client.headers_of(answer), reader), 0
        kind = answer.headers.get("content-type", "")
        async with aclosing(wire.events(body, kind, pass_on(answer, head))) as events:
            async for data in events:
                try:
                    with suppress(ValueError, *UNKNOWN_SHAPE):
                        pieces += bool(output := reader.push(data))
                        if output and control:
                            control.count_token(*output)
                            if control.is_held and control.tokens == 1:
                                control.emit(Verbatim(head._replace(ends_first_text=True)))
                except ReportedError as error:
                    if not is_sent():
                        raise client.reported(error, body) from None
                if call.purpose == "warm_up" and pieces > LONGEST_WARM_UP:
                    return Finish("length")  # the engine has been told no limit, or ignores it
    if not (reader.reply or is_sent()):
        raise EngineError("ended its answer early")
    return Finish(usage=reader.usage)


async def _whole(client: Client, answer: httpx.Response) -> AnswerPiece:
    data = await answer.aread()
    data = data if answer.is_success else client.redacted(data)
    return AnswerPiece(data, answer.status_code, client.headers_of(answer))
