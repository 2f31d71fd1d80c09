"""Any server with OpenAI's chat completions. The other dialects build on it."""

import json
from collections import defaultdict
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from pydantic_core import from_json

from ....core import Event, Finish, Reasoning, Relayed, Text, ToolCall
from ....openai_format import with_text
from ..http import EngineError
from .interface import Call, Dialect, EngineInfo
from .relay import for_one_token, relay_draft, relay_models, relay_reply, usage_in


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
        models = [each["id"] for each in listed]
        return EngineInfo(models, context_tokens=chosen.get("max_model_len"))

    def additions(self, call: Call) -> dict[str, Any]:
        """The engine's own fields."""
        return {}

    async def stream(self, call: Call) -> AsyncGenerator[Event]:
        reason = None
        usage: dict[str, Any] = {}
        timings: dict[str, Any] = {}
        tools: dict[int, dict[str, str]] = defaultdict(lambda: defaultdict(str))
        events = self.http.events(f"{self.api}/chat/completions", self._body(call), call.headers)
        async with aclosing(events):
            async for event in events:
                usage, timings = event.get("usage") or usage, event.get("timings") or timings
                for choice in event.get("choices") or ():
                    delta = choice.get("delta") or {}
                    if thought := delta.get("reasoning_content") or delta.get("reasoning"):
                        yield Reasoning(thought)
                    if text := delta.get("content"):
                        yield Text(text)
                    for part in delta.get("tool_calls") or ():  # each call comes in fragments
                        fragments = {"id": part.get("id"), **(part.get("function") or {})}
                        for name in ("id", "name", "arguments"):
                            tools[part.get("index", 0)][name] += fragments.get(name) or ""
                    reason = choice.get("finish_reason") or reason
        if reason in (None, "abort", "error"):
            return
        for fields in tools.values():
            yield ToolCall(**fields)
        counts = usage_in({"usage": usage, "timings": timings})
        yield Finish("length" if reason == "length" else "tool_calls" if tools else "stop", counts)

    def relay(self, call: Call) -> AsyncGenerator[Event]:
        request = call.request
        assert request.original
        # With no speculation to steer, the engine gets just what it would get directly.
        ours = self.additions(call) if self.speculates else {}
        if not request.user:
            ours.pop("cache_salt", None)
        body = self.extras | ours | from_json(request.original.body)
        if call.speculative:  # its text is newer than the body's, or cut short
            texts = (message.text for message in request.messages)
            body["messages"] = list(map(with_text, body["messages"], texts))
        if request.sampling.max_tokens:  # only a warm-up has a limit of ours
            body = for_one_token(body, self.is_service)
        relay = relay_draft if call.speculative else relay_reply
        return relay(self.http, f"{self.api}/chat/completions", body, call.headers)

    async def models(self) -> Relayed:
        return await relay_models(self.http, f"{self.api}/models")

    def _body(self, call: Call) -> dict[str, Any]:
        request = call.request
        body = {**self.extras, "model": call.model, "messages": call.messages, "stream": True}
        body["stream_options"] = {"include_usage": True}
        if request.sampling.max_tokens:
            body["max_tokens"] = request.sampling.max_tokens
        if request.tools:
            functions = (vars(t) | {"parameters": json.loads(t.parameters)} for t in request.tools)
            body["tools"] = [{"type": "function", "function": each} for each in functions]
        if request.response_format:
            schema = {"name": "reply", "schema": json.loads(request.response_format)}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        return body | call.options | self.additions(call)
