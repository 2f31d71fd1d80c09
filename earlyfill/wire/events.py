"""This module finds the JSON in a stream: of server-sent events, or of lines."""

from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator
from contextlib import aclosing
from typing import Any

import httpx
from httpx_sse import EventSource
from pydantic_core import to_json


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


async def whole(chunks: AsyncIterable[bytes]) -> AsyncGenerator[bytes]:
    yield b"".join([each async for each in chunks])


def named_event(value: dict[str, Any]) -> bytes:
    """It starts with a blank line, which ends any event that was cut off."""
    return b"\n\nevent: %s\ndata: %s\n\n" % (value["type"].encode(), to_json(value))


async def lines(chunks: AsyncIterable[bytes]) -> AsyncGenerator[str]:
    """Yield each line. httpx would also split at separators that a JSON string may hold."""
    pending = b""
    async for chunk in chunks:
        *whole, pending = (pending + chunk).split(b"\n")
        for line in filter(bytes.strip, whole):
            yield line.decode(errors="replace")
    if pending.strip():
        yield pending.decode(errors="replace")
