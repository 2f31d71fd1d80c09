"""A TCP relay on loopback, whose connections a test can break."""

import asyncio
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit


class Relay:
    def __init__(self, port):
        self._port = port
        self._writers = []
        self._open = True
        self.deaf = False  # whether to lose what the server sends

    def cut(self):
        self._open = False
        while self._writers:
            self._writers.pop().transport.abort()

    def mend(self):
        self._open, self.deaf = True, False

    async def accept(self, reader, writer):
        if not self._open:
            writer.transport.abort()
            return
        server_reader, server_writer = await asyncio.open_connection("127.0.0.1", self._port)
        self._writers += [writer, server_writer]
        await asyncio.gather(
            _pump(reader, server_writer, lambda: False),
            _pump(server_reader, writer, lambda: self.deaf),
        )


async def _pump(reader, writer, losing):
    with suppress(OSError):
        while data := await reader.read(65536):
            if not losing():
                writer.write(data)
    writer.close()


@asynccontextmanager
async def relay_to(http):
    relay = Relay(urlsplit(http).port)
    async with await asyncio.start_server(relay.accept, "127.0.0.1", 0) as listener:
        relay.http = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        try:
            yield relay
        finally:
            relay.cut()
