"""Ollama."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from pydantic_core import from_json

from ....core import Event, Finish, Reasoning, Text, Usage
from ....openai_format import Json
from ....settings import Settings
from ....text import CLOSE, OPEN
from ..errors import EngineError
from ..http import Http, without
from .interface import Call, EngineInfo
from .openai import OpenAi

_TOP_LEVEL = ("format", "keep_alive", "think")  # other settings go under `options`
_LOADED_SECONDS = 5  # for this long, a model that was seen loaded is taken to be


class Ollama(OpenAi):
    api = "/v1"
    may_end_early = shifts_context = True
    step_chars = 16  # each request has some 50 ms of overhead
    cache_advice = (
        "Keep the model loaded, with --backend-options '{\"keep_alive\": -1}', and give every "
        "client of this Ollama the same num_ctx."
    )

    def __init__(self, http: Http, settings: Settings) -> None:
        super().__init__(http, settings)
        self._loading: dict[str, asyncio.Task[Any]] = {}
        self._seen_loaded = "", 0.0  # a model, and when

    async def inspect(self, model: str | None) -> EngineInfo:
        models = [each["name"] for each in (await self.http.json("/api/tags"))["models"]]
        if not (model := EngineInfo(models).chosen(model)):
            return EngineInfo(models)
        await self._load(self._chat(model, [], {}))  # only then does Ollama tell its context
        context = (await self._loaded(model)).get("context_length")
        return EngineInfo(models, context_tokens=context)

    async def prepare(self, call: Call) -> None:
        """Ollama unloads an idle model, and a draft that is aborted would abort the loading too."""
        chat = self._chat(call.model, [], {})
        if original := call.request.original:
            if not call.speculative:
                return
            chat = {"model": str(from_json(original.body).get("model")), "messages": []}
        model, (seen, seen_at) = chat["model"], self._seen_loaded
        if model != seen or time.monotonic() - seen_at > _LOADED_SECONDS:
            if model in self._loading or not await self._loaded(model):
                await self._load(chat)
            self._seen_loaded = model, time.monotonic()

    async def render(self, call: Call) -> str:
        return await self._render(self._chat(call.model, call.messages, {}))

    def is_limited(self, call: Call) -> bool:
        is_native = call.request.is_plain_text and not call.request.original
        return "num_predict" not in self.http.removed if is_native else super().is_limited(call)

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
        if not (prompt := await self._render(chat | {"messages": messages})):
            raise EngineError("is too old to continue a reply's prefix", "setup")
        if prompt.rstrip().endswith(OPEN):  # the prefix isn't thinking, unless it says so
            is_thinking = begun["content"].lstrip().startswith(OPEN)
            prompt = prompt.rstrip().removesuffix(OPEN) if is_thinking else f"{prompt}{CLOSE}\n\n"
        return chat | {"prompt": prompt + begun["content"], "raw": True}

    async def _render(self, chat: Json) -> str:
        """A version without this field answers the chat instead, so it gets just one token."""
        options = chat["options"] | {"num_predict": 1}
        only_render = {"stream": False, "_debug_render_only": True, "options": options}
        debug = (await self.http.json("/api/chat", chat | only_render)).get("_debug_info")
        return str(debug["rendered_template"]) if debug else ""

    async def _loaded(self, model: str) -> Json:
        """What Ollama says of the model, if it is in memory."""
        loaded = (await self.http.json("/api/ps"))["models"]
        return next((each for each in loaded if each["name"] in (model, f"{model}:latest")), {})

    async def _load(self, chat: Json) -> None:
        """A chat with no messages only loads the model. It goes on if its caller is cancelled."""
        if (model := chat["model"]) not in self._loading:
            asking = self.http.json("/api/chat", chat | {"stream": False}, loads_model=True)
            self._loading[model] = loading = asyncio.create_task(asking)
            loading.add_done_callback(lambda _: self._loading.pop(model))
            loading.add_done_callback(lambda task: task.cancelled() or task.exception())
        await asyncio.shield(self._loading[model])

    def _chat(self, model: str, messages: list[Any], options: dict[str, Any]) -> dict[str, Any]:
        extras = dict(self.extras)
        top = {name: extras.pop(name) for name in _TOP_LEVEL if name in extras}
        given = {**(extras.pop("options", None) or {}), **extras}
        options = without([name for name in given if given[name] is None], given | options)
        # Unless told not to, Ollama cuts a long prompt without a word. `shift` is left alone,
        # since some versions reload the model for each client that sets it differently.
        return {**top, "truncate": False, "model": model, "messages": messages, "options": options}
