"""Any server with OpenAI's chat completions. All dialects but Ollama's build on it."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from ..http import EngineError
from .interface import Call, Dialect, End, EngineInfo, Piece, unfinished


class OpenAi(Dialect):
    step_chars = 64  # each warm-up may be billed
    cache_advice = "Turn on its prefix cache. Hosted services cache only long prefixes."

    @property
    def api(self) -> str:
        """A base address with a path is taken to have its version in it."""
        return "" if self.http.has_path else "/v1"

    async def inspect(self, model: str | None) -> EngineInfo:
        try:
            listed = (await self.http.json(f"{self.api}/models"))["data"]
        except EngineError as error:
            if error.status not in (404, 405):  # not every service lists its models
                raise
            listed = []
        chosen: dict[str, Any] = next((each for each in listed if model in (None, each["id"])), {})
        return EngineInfo(
            [each["id"] for each in listed], context_tokens=chosen.get("max_model_len")
        )

    def additions(self, call: Call) -> dict[str, Any]:
        """The engine's own fields."""
        return {}

    async def stream(self, call: Call) -> AsyncGenerator[Piece | End]:
        body = {
            **self.extras,
            "model": call.model,
            "messages": call.messages,
            "max_tokens": call.sampling.max_tokens,
            "stream": True,
            "stream_options": {"include_usage": True},
            **call.options,
            **self.additions(call),
        }
        reason = None
        usage: dict[str, Any] = {}
        timings: dict[str, Any] = {}
        events = self.http.events(f"{self.api}/chat/completions", body, call.headers)
        async with aclosing(events):
            async for event in events:
                usage, timings = event.get("usage") or usage, event.get("timings") or timings
                for choice in event.get("choices") or ():
                    delta = choice.get("delta") or {}
                    if thought := delta.get("reasoning_content") or delta.get("reasoning"):
                        yield Piece(thought, is_reasoning=True)
                    if text := delta.get("content"):
                        yield Piece(text)
                    reason = choice.get("finish_reason") or reason
        if reason in (None, "abort", "error"):
            raise unfinished()
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        yield End(
            "length" if reason == "length" else "stop",
            prompt_tokens=usage.get("prompt_tokens"),
            reused_tokens=timings.get("cache_n", cached),
            output_tokens=usage.get("completion_tokens"),
            prefill_ms=timings.get("prompt_ms"),
        )
