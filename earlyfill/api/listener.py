"""This module runs the app on uvicorn."""

import asyncio
import socket
import struct
from contextlib import suppress

import httptools
import uvicorn
from starlette.applications import Starlette
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from ..settings import Settings
from ..text import JSON_BYTES_PER_CHAR

# Far above the longest message, so that an overlong one gets `too_long` and keeps its connection.
_FRAME_BYTES = 4 * 2**20
_CLOSING_SECONDS = 2
# Clients keep an idle connection for 5 seconds, and load balancers for 60. If we closed it first,
# a request after a pause in the typing could be lost on its way.
_IDLE_SECONDS = 75


class _DecliningProtocol(HttpToolsProtocol):
    """Java offers to upgrade each request to HTTP/2, and httptools then skips its body."""

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:
            self.send_400_response("Invalid HTTP request received.")
        except httptools.HttpParserUpgrade as offer:
            if super()._should_upgrade():
                self.handle_websocket_upgrade()
            else:
                self._read_without_offer(data[offer.args[0] :])

    def _should_upgrade(self) -> bool:
        return True  # so that uvicorn starts no request that has an offer

    def _read_without_offer(self, rest: bytes) -> None:
        if (method := self.parser.get_method()) == b"CONNECT":  # which is an offer by itself
            self.send_400_response("Invalid HTTP request received.")
            return
        start = b"%s %s HTTP/%s" % (method, self.url, self.parser.get_http_version().encode())
        headers = (b"%s: %s" % each for each in self.headers if each[0] != b"upgrade")
        self.parser = httptools.HttpRequestParser(self)
        self.data_received(b"\r\n".join([start, *headers, b"", rest]))


class _AbortingProtocol(WebSocketsSansIOProtocol):
    """uvicorn closes a socket only once all is sent, which is never if the client doesn't read."""

    def on_task_complete(self, task: asyncio.Task[None]) -> None:
        super().on_task_complete(task)
        if not self.disconnected:
            self.loop.call_later(_CLOSING_SECONDS if self.writable.is_set() else 0, self._abort)

    def keepalive_timeout(self) -> None:
        super().keepalive_timeout()
        self.loop.call_later(_CLOSING_SECONDS, self._abort)

    def _abort(self) -> None:
        if self.disconnected:
            return
        if self.transport.get_write_buffer_size():  # the kernel should drop its part too
            with suppress(OSError):
                no_linger = socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
                self.transport.get_extra_info("socket").setsockopt(*no_linger)
        self.transport.abort()


def create_server(app: Starlette, settings: Settings) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        log_config=None,
        log_level="warning",  # uvicorn's debug log would show frames, and so unsent text
        http=_DecliningProtocol,
        ws=_AbortingProtocol,
        ws_max_size=max(_FRAME_BYTES, 2 * JSON_BYTES_PER_CHAR * settings.message_chars),
        ws_per_message_deflate=False,  # frames are tiny, and their compressed size leaks content
        timeout_keep_alive=_IDLE_SECONDS,
        timeout_graceful_shutdown=5,  # replies have been drained by then
    )

    class DrainingServer(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            # uvicorn closes WebSockets first, which would cut off replies that are nearly done.
            await app.state.registry.drain(settings.drain_seconds)
            await asyncio.sleep(0.01)  # for the last `done` to be written
            await super().shutdown(sockets)

    return DrainingServer(config)


def allow_more_files() -> None:
    """The usual soft limit of 1,024 is below --max-connections."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        ceiling = 2**16 if hard == resource.RLIM_INFINITY else hard
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, ceiling), hard))
