"""Any server with OpenAI's chat completions. The other dialects build on it."""

import json
from collections.abc import AsyncGenerator, Collection
from contextlib import aclosing
from typing import Any

from pydantic_core import from_json

from ....core import Event, Relayed
from ....openai_format import Json, with_text
from ..errors import EngineError
from ..http import without
from .chunks import ChunkReader
from .interface import Call, Dialect, EngineInfo
from .relay import for_one_token, relay_draft, relay_models, relay_reply

_CONTEXT_FIELDS = ("max_model_len", "context_length", "context_window", "max_context_length")


class OpenAi(Dialect):
    step_chars = 64  # each warm-up may be billed
    cache_advice = "Turn on its prefix cache. Hosted services cache only long prefixes."

    @property
    def api(self) -> str:
        """A base address with a path is taken to have its version in it."""
        return "" if self.http.has_path else "/v1"

    async def inspect(self, model: str | None) -> EngineInfo:
        try:
            listed = _models_in(await self.http.json(f"{self.api}/models"))
        except EngineError as error:
            # A service may have no list, or want another kind of key for it.
            is_unneeded = self.is_service and (model or self.relays) and error.kind != "down"
            if (error.status or 0) >= 500 or not (is_unneeded or error.status in (404, 405)):
                raise
            listed = {}
        chosen = next((each for name, each in listed.items() if model in (None, name)), {})
        lengths = (chosen.get(name) for name in _CONTEXT_FIELDS)
        context = next((each for each in lengths if isinstance(each, int)), None)
        return EngineInfo(list(listed), context_tokens=context)

    def additions(self, call: Call) -> dict[str, Any]:
        """The engine's own fields."""
        return {}

    def is_limited(self, call: Call) -> bool:
        is_replaced = call.fills_context or self.extras.get("max_completion_tokens")
        return super().is_limited(call) and not is_replaced

    async def stream(self, call: Call) -> AsyncGenerator[Event]:
        chunks = ChunkReader()
        events = self.http.events(f"{self.api}/chat/completions", self._body(call), call.headers)
        async with aclosing(events):
            async for event in events:
                for piece in chunks.push(event):
                    yield piece
        for last in chunks.end():
            yield last

    def relay(self, call: Call) -> AsyncGenerator[Event]:
        request = call.request
        assert request.original
        # With no speculation to steer, the engine gets just what it would get directly.
        ours = self.additions(call) if self.speculates else {}
        if not request.user:
            ours.pop("cache_salt", None)
        theirs = from_json(request.original.body)
        body = self.extras | ours | theirs
        if call.speculative:  # its text is newer than the body's, or cut short
            texts = (message.text for message in request.messages)
            body["messages"] = list(map(with_text, body["messages"], texts))
            # Either kind of answer can be made from a stream with usage.
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        if request.sampling.max_tokens:  # only a warm-up has a limit of ours
            body = for_one_token(body, self.is_service)
        relay = relay_draft if call.speculative else relay_reply
        body = self._as_accepted(body, call, kept=theirs)
        return relay(self.http, f"{self.api}/chat/completions", body, call.headers)

    async def models(self) -> Relayed:
        return await relay_models(self.http, f"{self.api}/models")

    def _body(self, call: Call) -> dict[str, Any]:
        request = call.request
        body = {**self.extras, "model": call.model, "messages": call.messages, "stream": True}
        body["stream_options"] = {"include_usage": True}
        if call.fills_context:
            body = without(("max_tokens", "max_completion_tokens"), body)
        elif request.sampling.max_tokens and self.is_limited(call):
            body["max_tokens"] = request.sampling.max_tokens
        elif request.sampling.max_tokens == 1 and body.get("max_completion_tokens"):
            body["max_completion_tokens"] = 1  # a warm-up, which the operator's limit isn't for
        if request.tools:
            functions = (vars(t) | {"parameters": json.loads(t.parameters)} for t in request.tools)
            body["tools"] = [{"type": "function", "function": each} for each in functions]
        if request.response_format:
            schema = {"name": "reply", "schema": json.loads(request.response_format)}
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        return self._as_accepted(body | call.options | self.additions(call), call)

    def _as_accepted(self, body: Json, call: Call, kept: Collection[str] = ()) -> Json:
        """Without what the engine has refused. Hosted reasoning models name the limit otherwise."""
        left_out = call.left_out.difference(kept)
        if "max_tokens" in left_out and "max_tokens" in body:
            body = body | {"max_completion_tokens": body["max_tokens"]}
        return without(left_out, body)


def _models_in(answer: Any) -> dict[str, Json]:
    """By name. Together's list is bare, and some are under `models`, or hold only names."""
    listed = answer if isinstance(answer, list) else answer.get("data") or answer.get("models")
    described = ({"id": each} if isinstance(each, str) else each for each in listed or ())
    return {each.get("id") or each["name"]: each for each in described}
