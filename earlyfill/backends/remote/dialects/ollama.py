"""Ollama."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from ....core import Event, Finish, Reasoning, Text, Usage
from ..http import EngineError
from .interface import Call, EngineInfo
from .openai import OpenAi

_TOP_LEVEL = ("format", "keep_alive", "think")  # other settings go under `options`


class Ollama(OpenAi):
    api = "/v1"
    step_chars = 16  # each request has some 50 ms of overhead
    cache_advice = (
        "Keep the model loaded, with --backend-options '{\"keep_alive\": -1}', and give every "
        "client of this Ollama the same num_ctx."
    )

    async def inspect(self, model: str | None) -> EngineInfo:
        models = [each["name"] for each in (await self.http.json("/api/tags"))["models"]]
        if model is None and len(models) != 1:
            return EngineInfo(models)
        model = model or models[0]
        # With no messages this only loads the model, and then Ollama tells its context.
        await self.http.json("/api/chat", self._chat(model, [], {}) | {"stream": False})
        loaded = (await self.http.json("/api/ps"))["models"]
        contexts = {each["name"]: each.get("context_length") for each in loaded}
        context = contexts.get(model) or contexts.get(f"{model}:latest")
        return EngineInfo(models, context_tokens=context)

    def stream(self, call: Call) -> AsyncGenerator[Event]:
        """Its own route takes its own settings, and the OpenAI one takes tools and images as is."""
        return self._stream_native(call) if call.request.is_plain_text else super().stream(call)

    async def _stream_native(self, call: Call) -> AsyncGenerator[Event]:
        options = {**call.options, "num_predict": call.request.sampling.max_tokens or -1}
        path, body = "/api/chat", self._chat(call.model, call.messages, options)
        if call.prefix:
            path, body = "/api/generate", await self._continuing(body)
        async with aclosing(self.http.events(path, body, call.headers)) as events:
            async for event in events:
                message = event.get("message") or {}
                if thought := message.get("thinking"):
                    yield Reasoning(thought)
                if text := message.get("content") or event.get("response"):
                    yield Text(text)
                if event.get("done"):
                    nanoseconds = event.get("prompt_eval_duration")
                    usage = Usage(
                        prompt_tokens=event.get("prompt_eval_count"),  # the cached ones too
                        output_tokens=event.get("eval_count"),
                        prefill_ms=None if nanoseconds is None else nanoseconds / 1e6,
                    )
                    yield Finish(
                        "length" if event.get("done_reason") == "length" else "stop", usage
                    )

    async def _continuing(self, chat: dict[str, Any]) -> dict[str, Any]:
        """Many templates close a last assistant message, so add it to the raw prompt."""
        *messages, begun = chat.pop("messages")
        only_render = {"messages": messages, "stream": False, "_debug_render_only": True}
        debug = (await self.http.json("/api/chat", chat | only_render)).get("_debug_info")
        if not debug:
            raise EngineError("is too old to continue a reply's prefix")
        return chat | {"prompt": debug["rendered_template"] + begun["content"], "raw": True}

    def _chat(self, model: str, messages: list[Any], options: dict[str, Any]) -> dict[str, Any]:
        extras = dict(self.extras)
        top = {name: extras.pop(name) for name in _TOP_LEVEL if name in extras}
        options = {**extras.pop("options", {}), **extras, **options}
        # Unless told not to, Ollama cuts a long prompt without a word.
        whole = {"truncate": False, "shift": False}
        return {**top, **whole, "model": model, "messages": messages, "options": options}
