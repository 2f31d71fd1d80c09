"""At `/typing`, a page with the tag reports its text box. Nothing is ever sent back."""

import asyncio
from contextlib import suppress
from typing import Literal

from pydantic import BaseModel, Field, NonNegativeInt, ValidationError
from starlette.websockets import WebSocket, WebSocketDisconnect, WebSocketDisconnected

from ..errors import ClosingError
from ..limits import ConnectionLimit, RateLimit
from .page import Page
from .proxy import Proxy
from .screen import MOST_FINGERPRINTS, Screen

_POLICY_VIOLATION, _TRY_AGAIN_LATER = 1008, 1013


class _Report(BaseModel):
    """frontend/src/attach/reporter.ts writes these. Only that script relies on their shape."""

    type: Literal["focus", "input", "send", "emptied", "screen", "leave"]
    text: str = ""
    keep: NonNegativeInt = 0
    editor: bool = False  # with a screen: whether the box is a rich editor
    salt: int = Field(0, ge=0, lt=2**32)
    fingerprints: str = Field("", max_length=9 * MOST_FINGERPRINTS, pattern="^[0-9a-f ]*$")


async def serve_typing(proxy: Proxy, limit: ConnectionLimit, socket: WebSocket) -> None:
    """Whether it closes depends only on what the page sent, and never on a match."""
    await socket.accept()
    with suppress(WebSocketDisconnect, WebSocketDisconnected):
        try:
            with limit.counting():
                page = proxy.ties.open(socket.headers.get("origin", ""))
                try:
                    await _read(socket, page, proxy)
                finally:
                    proxy.ties.close(page)
        except ClosingError as error:
            proxy.backend.metrics.errors.labels(error.code).inc()
            is_passing = error.code in ("overloaded", "rate_limited")
            await socket.close(_TRY_AGAIN_LATER if is_passing else _POLICY_VIOLATION, error.code)


async def _read(socket: WebSocket, page: Page, proxy: Proxy) -> None:
    settings = proxy.settings
    rate = RateLimit(settings.messages_per_second)
    while (event := await socket.receive())["type"] == "websocket.receive":
        await asyncio.sleep(0)  # frames that are already here would never let others run
        if not rate.allows():
            raise ClosingError("rate_limited", "Too many frames.")
        try:
            report = _Report.model_validate_json(event.get("text") or "")
        except ValidationError:
            raise ClosingError("bad_message", "Not a report.") from None
        if settings.chosen_mode == "off":
            continue
        match report.type:
            case "focus":
                page.focus()
            case "input":
                text = page.text[: report.keep] + report.text
                page.edit(text if len(text) <= settings.message_chars else "")
            case "send":
                proxy.ties.send(page)
            case "emptied":
                page.emptied_by_send()
            case "screen":
                page.is_editor = report.editor
                page.show(Screen(report.salt, report.fingerprints))
            case "leave":
                page.show(None)
