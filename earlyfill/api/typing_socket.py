"""`/typing`: an attached page reports its text box. Nothing is ever sent back."""

import asyncio
from contextlib import suppress
from typing import Literal

from pydantic import BaseModel, NonNegativeInt, ValidationError
from starlette.websockets import WebSocket, WebSocketDisconnect, WebSocketDisconnected

from ..errors import ClosingError
from ..proxy.attached_box import AttachedBox
from ..proxy.ties import Ties
from ..rate_limit import RateLimit
from .admission import Admission

_POLICY_VIOLATION, _TRY_AGAIN_LATER = 1008, 1013


class _Report(BaseModel):
    """frontend/src/attach/reporter.ts writes these. Only that script relies on their shape."""

    type: Literal["input", "send", "emptied", "moved", "leave"]
    text: str = ""
    keep: NonNegativeInt = 0
    editor: bool = False  # with a send: whether the box is a rich editor


async def serve_typing(ties: Ties, admission: Admission, socket: WebSocket) -> None:
    """Why it closes depends only on what the page sent, and never on a match."""
    await socket.accept()
    with suppress(WebSocketDisconnect, WebSocketDisconnected):
        try:
            with admission.typing.counting():  # apart, since these need no token
                box = ties.open()
                try:
                    await _read(socket, box, admission)
                finally:
                    ties.close(box)
        except ClosingError as error:
            admission.metrics.errors.labels(error.code).inc()
            is_passing = error.code in ("overloaded", "rate_limited")
            await socket.close(_TRY_AGAIN_LATER if is_passing else _POLICY_VIOLATION, error.code)


async def _read(socket: WebSocket, box: AttachedBox, admission: Admission) -> None:
    settings = admission.settings
    rate = RateLimit(settings.messages_per_second)
    while (event := await socket.receive())["type"] == "websocket.receive":
        await asyncio.sleep(0)  # frames that are already here would never let others run
        if not rate.allows():
            raise ClosingError("rate_limited", "Too many frames.")
        try:
            report = _Report.model_validate_json(event.get("text") or "")
        except ValidationError:
            raise ClosingError("bad_message", "Not a report.") from None
        if settings.mode == "off":
            continue
        match report.type:
            case "input":
                text = box.text[: report.keep] + report.text
                box.edit(text if len(text) <= settings.message_chars else "")
            case "send":
                box.is_editor = report.editor
                box.send()
            case "emptied":
                box.emptied_by_send()
            case "moved":
                box.moved_by_send()
            case "leave":
                box.leave()
