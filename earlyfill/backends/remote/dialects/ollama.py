"""Ollama."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from ..http import EngineError
from .interface import Call, Dialect, End, EngineInfo, Piece, unfinished

_TOP_LEVEL = ("format", "keep_alive", "think")  # other settings go under `options`


class Ollama(Dialect):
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
        await self.http.json("/api/chat", self._body(model, [], {}) | {"stream": False})
        loaded = (await self.http.json("/api/ps"))["models"]
        contexts = {each["name"]: each.get("context_length") for each in loaded}
        return EngineInfo(
            models, context_tokens=contexts.get(model) or contexts.get(f"{model}:latest")
        )

    async def stream(self, call: Call) -> AsyncGenerator[Piece | End]:
        options = {**call.options, "num_predict": call.sampling.max_tokens}
        path, body, end = "/api/chat", self._body(call.model, call.messages, options), None
        if call.sampling.prefix:
            path, body = "/api/generate", await self._continuing(body)
        async with aclosing(self.http.events(path, body, call.headers)) as events:
            async for event in events:
                message = event.get("message") or {}
                if thought := message.get("thinking"):
                    yield Piece(thought, is_reasoning=True)
                if text := message.get("content") or event.get("response"):
                    yield Piece(text)
                end = event if event.get("done") else end
        if not end:
            raise unfinished()
        yield End(
            "length" if end.get("done_reason") == "length" else "stop",
            prompt_tokens=end.get("prompt_eval_count"),  # the cached ones too
            output_tokens=end.get("eval_count"),
            prefill_ms=end["prompt_eval_duration"] / 1e6 if "prompt_eval_duration" in end else None,
        )

    async def _continuing(self, chat: dict[str, Any]) -> dict[str, Any]:
        """Many templates close a last assistant message, so add it to the raw prompt."""
        *messages, begun = chat.pop("messages")
        only_render = {"messages": messages, "stream": False, "_debug_render_only": True}
        debug = (await self.http.json("/api/chat", chat | only_render)).get("_debug_info")
        if not debug:
            raise EngineError("is too old to continue a reply's prefix")
        return chat | {"prompt": debug["rendered_template"] + begun["content"], "raw": True}

    def _body(self, model: str, messages: list[Any], options: dict[str, Any]) -> dict[str, Any]:
        extras = dict(self.extras)
        top = {name: extras.pop(name) for name in _TOP_LEVEL if name in extras}
        options = {**extras.pop("options", {}), **extras, **options}
        # Unless told not to, Ollama cuts a long prompt without a word.
        whole = {"truncate": False, "shift": False}
        return {**top, **whole, "model": model, "messages": messages, "options": options}
