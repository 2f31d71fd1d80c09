"""This module finds the JSON in a stream: of server-sent events, or of lines."""

from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator
from contextlib import aclosing

import httpx
from httpx_sse import EventSource


async def event_data(chunks: AsyncIterable[bytes]) -> AsyncGenerator[str]:
    """Yield the data of each server-sent event."""

    async def closed() -> AsyncIterator[bytes]:
        async for chunk in chunks:
            yield chunk
        yield b"\n\n"  # some services don't end their last event

    # The parser reads only from a response, and some engines give theirs another type.
    response = httpx.Response(200, headers={"content-type": "text/event-stream"}, content=closed())
    async with aclosing(EventSource(response).aiter_sse()) as events:
        async for event in events:
            if event.data:
                yield event.data


async def lines(chunks: AsyncIterable[bytes]) -> AsyncGenerator[str]:
    """Yield each line. httpx would also split at separators that a JSON string may hold."""
    pending = b""
    async for chunk in chunks:
        *whole, pending = (pending + chunk).split(b"\n")
        for line in filter(bytes.strip, whole):
            yield line.decode(errors="replace")
    if pending.strip():
        yield pending.decode(errors="replace")
