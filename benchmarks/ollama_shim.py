"""This stands in for Ollama from 0.30 on, which runs each model on a llama-server.

As there, a chat is rendered first and goes to `/completion`, and a raw prompt keeps a leading token
that a chat's loses. Only the routes that earlyfill and the sessions use are here.
"""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass, field
from typing import TypeAlias

import httpx

from earlyfill.wire.chat_completions import END_OF_STREAM, as_event
from earlyfill.wire.interface import Json

Answer: TypeAlias = Json | list[Json] | AsyncIterator[bytes] | None  # None is a 404

MODEL = "small"
RUNNER_FLAGS = "-np", "1", "-c", "4096", "-b", "1024", "-ub", "1024"
MODEL_INFO: dict[str, Json] = {
    "plain": {"general.architecture": "llama"},
    "hybrid": {"general.architecture": "lfm2", "lfm2.shortconv.l_cache": 3},
    "window": {"general.architecture": "gemma3", "gemma3.attention.sliding_window": 512},
}


def chatml(messages: list[Json]) -> str:
    turns = (f"<|im_start|>{each['role']}\n{each['content']}<|im_end|>\n" for each in messages)
    return "".join(turns) + "<|im_start|>assistant\n"


@dataclass
class OllamaShim:
    kind: str
    start_runner: Callable[[], AbstractAsyncContextManager[httpx.AsyncClient]]
    version: str = "0.40.0"
    leading_token: str = ""  # which the template writes, and the runner's tokenizer adds
    uses: int = 0
    _runner: httpx.AsyncClient | None = None
    _loaded: AsyncExitStack = field(default_factory=AsyncExitStack)
    _loading: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def unload(self) -> None:
        self._runner = None
        await self._loaded.aclose()

    async def answer(self, path: str, body: Json) -> Answer:
        listed = {"name": f"{MODEL}:latest", "context_length": 4096, "expires_at": str(self.uses)}
        described: dict[str, Json] = {
            "/api/version": {"version": self.version},
            "/api/tags": {"models": [listed]},
            "/api/ps": {"models": [listed] * bool(self._runner)},
            "/api/show": {"model_info": MODEL_INFO[self.kind]},
        }
        if path not in ("/api/chat", "/api/generate", "/v1/chat/completions"):
            return described.get(path)
        async with self._loading:
            self._runner = self._runner or await self._loaded.enter_async_context(
                self.start_runner()
            )
        self.uses += 1
        if not (body.get("messages") or body.get("prompt")):
            return {"done": True}
        prompt = body.get("prompt") or chatml(body["messages"])
        if body.get("_debug_render_only"):
            return {"_debug_info": {"rendered_template": self.leading_token + prompt}}
        limit = body.get("max_tokens") or body.get("options", {}).get("num_predict", -1)
        events = self._complete(self._runner, prompt, limit)
        if path == "/v1/chat/completions":
            if body.get("stream"):
                return self._as_chunks(events, has_usage="stream_options" in body)
            return await self._as_whole(events)
        return [each async for each in events][-1]

    async def _complete(
        self, runner: httpx.AsyncClient, prompt: str, limit: int
    ) -> AsyncIterator[Json]:
        asked = {"prompt": prompt, "n_predict": limit, "stream": True, "temperature": 0}
        async with runner.stream("POST", "/completion", json=asked) as answer:
            async for line in answer.raise_for_status().aiter_lines():
                if not line.startswith("data: "):
                    continue
                if not (event := json.loads(line[6:]))["stop"]:
                    yield {"response": event["content"]}
                    continue
                timings = event["timings"]
                cached = {"prompt_eval_cached_count": timings["cache_n"]}
                yield {
                    "done": True,
                    "prompt_eval_count": timings["cache_n"] + timings["prompt_n"],
                    "prompt_eval_duration": int(timings["prompt_ms"] * 1e6),
                } | (cached if self.version >= "0.30" else {})

    async def _as_chunks(
        self, events: AsyncIterator[Json], has_usage: bool
    ) -> AsyncIterator[bytes]:
        async for each in events:
            delta = {"delta": {"content": each.get("response", "")}}
            yield as_event({"choices": [delta | {"finish_reason": each.get("done") and "length"}]})
        if has_usage:
            yield as_event({"choices": [], "usage": {"prompt_tokens": each["prompt_eval_count"]}})
        yield END_OF_STREAM

    async def _as_whole(self, events: AsyncIterator[Json]) -> Json:
        text = "".join([each.get("response", "") async for each in events])
        return {"choices": [{"message": {"content": text}, "finish_reason": "length"}]}
