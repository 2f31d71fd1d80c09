"""This stands in for a hosted OpenAI-style service. It is slow to start, and has no cache."""

import asyncio
import sys
import zlib
from collections.abc import AsyncIterator
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from earlyfill.wire.chat_completions import CHAT_COMPLETIONS, END_OF_STREAM, as_event
from earlyfill.wire.interface import Json

_WORD_SECONDS = 0.02
text_of = CHAT_COMPLETIONS.text_of


def reply_to(body: Json) -> str:
    """The reply tells any two texts, histories or users apart."""
    asked = [body.get("user"), *map(text_of, body["messages"])]
    return f"This is reply number {zlib.crc32(repr(asked).encode())}, and there is no more to say."


class Service:
    def __init__(self, first_text_seconds: float = 0) -> None:
        self.requests: list[Json] = []
        self.begun = self.in_flight = 0  # of the waits for a first text
        self.flowing = asyncio.Event()  # clear it to hold back every reply
        self.flowing.set()
        self._seconds = first_text_seconds

    def routes(self) -> list[Route]:
        completions = Route("/v1/chat/completions", self._complete, methods=["POST"])
        return [completions, Route("/v1/models", self._models)]

    async def answer(self, body: Json) -> Response:
        limit = body.get("max_tokens") or body.get("max_completion_tokens")
        words = [f"{word} " for word in reply_to(body).split()][:limit]
        words[-1] = words[-1].rstrip()
        prompt = sum(len(text_of(each).split()) + 4 for each in body["messages"])
        usage = {"prompt_tokens": prompt, "completion_tokens": len(words)}
        usage["total_tokens"] = sum(usage.values())
        fields = {"id": "chatcmpl-1", "created": 1, "model": body.get("model")}
        if body.get("stream"):
            events = self._stream(body, words, fields | {"object": "chat.completion.chunk"}, usage)
            return StreamingResponse(events, media_type="text/event-stream")
        await self._wait()
        message = {"role": "assistant", "content": "".join(words)}
        choices = [{"index": 0, "message": message, "logprobs": None, "finish_reason": "stop"}]
        return JSONResponse(
            fields | {"object": "chat.completion", "choices": choices, "usage": usage}
        )

    async def _models(self, _: Request) -> Response:
        models = [{"id": name, "object": "model"} for name in ("small", "large")]
        return JSONResponse({"object": "list", "data": models})

    async def _complete(self, request: Request) -> Response:
        try:
            self.requests.append(body := await request.json())
        except ClientDisconnect:  # a draft was aborted on its way
            return Response()
        if body.get("stream"):  # a StreamingResponse notices a hang-up itself
            return await self.answer(body)
        answering = asyncio.create_task(self.answer(body))
        hang_up: asyncio.Future[Any] = asyncio.ensure_future(request.receive())
        await asyncio.wait([answering, hang_up], return_when=asyncio.FIRST_COMPLETED)
        hang_up.cancel()
        return Response() if answering.cancel() else answering.result()

    async def _wait(self) -> None:
        self.begun += 1
        self.in_flight += 1
        try:
            await asyncio.sleep(self._seconds)
            await self.flowing.wait()
        finally:
            self.in_flight -= 1

    async def _stream(
        self, body: Json, words: list[str], fields: Json, usage: Json
    ) -> AsyncIterator[bytes]:
        def event(reason: str | None = None, **delta: Any) -> bytes:
            choice = {"index": 0, "delta": delta, "finish_reason": reason}
            return as_event(fields | {"choices": [choice]})

        yield event(role="assistant", content="")
        await self._wait()
        for word in words:
            yield event(content=word)
            await asyncio.sleep(self._seconds and _WORD_SECONDS)
        yield event("stop")
        if (body.get("stream_options") or {}).get("include_usage"):
            yield as_event(fields | {"choices": [], "usage": usage})
        yield END_OF_STREAM


if __name__ == "__main__":
    app = Starlette(routes=Service(float(sys.argv[2])).routes())
    uvicorn.run(app, port=int(sys.argv[1]), log_level="warning")
