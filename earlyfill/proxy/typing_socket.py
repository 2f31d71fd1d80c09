"""At `/typing`, a page with the tag reports its text box. Nothing is ever sent back."""

import asyncio
from contextlib import suppress
from typing import Literal

from pydantic import BaseModel, NonNegativeInt, ValidationError
from starlette.websockets import WebSocket, WebSocketDisconnect, WebSocketDisconnected

from ..errors import ClosingError
from ..limits import ConnectionLimit, RateLimit
from ..settings import Settings
from .page import Page
from .proxy import Proxy

_POLICY_VIOLATION, _TRY_AGAIN_LATER = 1008, 1013


class _Report(BaseModel):
    """frontend/src/attach/reporter.ts writes these. Only that script relies on their shape."""

    type: Literal["input", "send", "emptied", "moved", "leave"]
    text: str = ""
    keep: NonNegativeInt = 0
    editor: bool = False  # with a send: whether the box is a rich editor


async def serve_typing(proxy: Proxy, limit: ConnectionLimit, socket: WebSocket) -> None:
    """Whether it closes depends only on what the page sent, and never on a match."""
    await socket.accept()
    with suppress(WebSocketDisconnect, WebSocketDisconnected):
        try:
            with limit.counting():
                page = proxy.ties.open()
                try:
                    await _read(socket, page, proxy.settings)
                finally:
                    proxy.ties.close(page)
        except ClosingError as error:
            proxy.backend.metrics.errors.labels(error.code).inc()
            is_passing = error.code in ("overloaded", "rate_limited")
            await socket.close(_TRY_AGAIN_LATER if is_passing else _POLICY_VIOLATION, error.code)


async def _read(socket: WebSocket, page: Page, settings: Settings) -> None:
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
                text = page.text[: report.keep] + report.text
                page.edit(text if len(text) <= settings.message_chars else "")
            case "send":
                page.is_editor = report.editor
                page.send()
            case "emptied":
                page.emptied_by_send()
            case "moved":
                page.moved_by_send()
            case "leave":
                page.leave()
