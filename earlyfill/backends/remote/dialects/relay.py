"""Passes an application's own OpenAI request to the engine, and its answer back unchanged."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from contextlib import suppress
from dataclasses import replace

import httpx
from pydantic_core import from_json

from ....core import Event, Finish, Relayed
from ....openai_format import EventSplitter, Json, has_output
from ..http import Http
from .chunks import usage_in

_HEADERS = ("content-type", "retry-after", "x-request-id", "x-ratelimit-", "x-should-retry")


def for_one_token(body: Json, is_service: bool) -> Json:
    """Some hosted models refuse `max_tokens`, and Ollama heeds nothing else."""
    limits = [
        name for name in ("max_completion_tokens", "max_tokens", "n_predict") if body.get(name)
    ]
    if not (is_service and limits):
        limits.append("max_tokens")
    return {name: body[name] for name in body if name != "n"} | dict.fromkeys(limits, 1)


async def relay_models(http: Http, path: str) -> Relayed:
    with http.failures():
        async with asyncio.timeout(http.seconds), http.answer(path, None, {}) as answer:
            return await _whole(http, answer)


async def relay_reply(
    http: Http, path: str, body: Json, headers: Mapping[str, str]
) -> AsyncGenerator[Event]:
    """Whatever the engine answers is the reply, an error too."""
    figures: Json = {}
    async with http.answer(path, body, headers) as answer:
        if answer.is_success and body.get("stream"):
            head, splitter = _head(answer), EventSplitter()
            async for data in answer.aiter_bytes():
                yield replace(head, data=data)
                await asyncio.sleep(0)  # let it go out before more is read
                for event in splitter.push(data):
                    figures |= _figures(event)
        else:
            yield (whole := await _whole(http, answer))
            figures = _figures(whole.data)
    yield Finish(usage=usage_in(figures))


async def relay_draft(
    http: Http, path: str, body: Json, headers: Mapping[str, str]
) -> AsyncGenerator[Event]:
    """One event a piece, and none before the first output, so that it can be asked again."""
    figures: Json = {}
    has_begun = has_ended = False
    async with http.answer(path, body, headers) as answer:
        await http.check(answer, body)
        head, splitter, waiting = _head(answer), EventSplitter(), b""
        async for data in answer.aiter_bytes():
            for event in splitter.push(data):
                chunk = from_json(event)
                has_ended |= any(each.get("finish_reason") for each in chunk.get("choices") or ())
                has_begun |= has_ended or has_output(chunk)
                waiting += b"data: " + event + b"\n\n"
                if has_begun:
                    yield replace(head, data=waiting)
                    waiting = b""
                http.check_event(chunk, body)
                figures |= _figures(event)
    if has_ended or (has_begun and splitter.is_done):
        yield Finish(usage=usage_in(figures))


def _head(answer: httpx.Response) -> Relayed:
    headers = tuple(each for each in answer.headers.items() if each[0].startswith(_HEADERS))
    return Relayed(b"", answer.status_code, headers)


async def _whole(http: Http, answer: httpx.Response) -> Relayed:
    data = await answer.aread()
    return replace(_head(answer), data=data if answer.is_success else http.redacted(data))


def _figures(data: bytes) -> Json:
    if b'"usage"' in data or b'"timings"' in data:
        with suppress(ValueError, AttributeError):  # it is passed on, whatever it is
            answer = from_json(data)
            return {name: answer[name] for name in ("usage", "timings") if answer.get(name)}
    return {}
