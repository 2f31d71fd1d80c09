"""This module imitates a network with a loopback relay that delays bytes in both directions."""

import asyncio
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import replace

import httpx

from .target import Target


@contextmanager
def delayed(target: Target, round_trip_ms: float) -> Iterator[Target]:
    """Yield the same server behind a relay that adds a round trip. It runs on its own thread."""
    if not round_trip_ms:
        yield target
        return
    url = httpx.URL(target.base)
    address = url.host, url.port or (443 if url.scheme == "https" else 80)
    port: Future[int] = Future()
    stop: Future[None] = Future()

    async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, asyncio.CancelledError):
            far_reader, far_writer = await asyncio.open_connection(*address)
            seconds = round_trip_ms / 2000
            await asyncio.gather(
                _carry(reader, far_writer, seconds), _carry(far_reader, writer, seconds)
            )
        writer.close()

    async def relay() -> None:
        listener = await asyncio.start_server(accept, "127.0.0.1", 0)
        port.set_result(listener.sockets[0].getsockname()[1])
        await asyncio.wrap_future(stop)
        listener.close()

    thread = threading.Thread(target=lambda: asyncio.run(relay()), daemon=True)
    thread.start()
    try:
        yield replace(target, relay_port=port.result(timeout=10))
    finally:
        stop.set_result(None)
        thread.join()


async def _carry(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, seconds: float
) -> None:
    loop = asyncio.get_running_loop()
    on_the_way: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

    async def read() -> None:
        with suppress(OSError):
            while data := await reader.read(2**16):
                on_the_way.put_nowait((loop.time() + seconds, data))
        on_the_way.put_nowait((0, b""))

    reading = asyncio.create_task(read())
    try:
        while (next_up := await on_the_way.get())[1]:
            await asyncio.sleep(next_up[0] - loop.time())
            writer.write(next_up[1])
    finally:
        reading.cancel()
        writer.close()
