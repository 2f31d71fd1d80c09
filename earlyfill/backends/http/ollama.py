"""This is the dialect of Ollama."""

import asyncio
import json
import math
import time
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, suppress
from typing import Any

from ...core import Event, Finish, Reasoning, Request, Text, Usage
from ...settings import Settings, is_cloud_model
from ...text import CLOSE, OPEN
from ...wire.chat_completions import CHAT_COMPLETIONS
from ...wire.events import lines
from ...wire.interface import Json, ReportedError, WireRequest
from ...wire.ollama import OLLAMA_CHAT
from ...wire.parts import as_object, without
from .call import Call
from .client import Client
from .dialect import Dialect, EngineInfo, LoadedModel
from .errors import EngineError

_TOP_LEVEL = ("format", "keep_alive", "think")  # other settings go under `options`
_LOAD_OPTIONS = ("num_ctx", "num_batch", "num_gpu", "main_gpu", "num_thread", "use_mmap")
_LOADED_SECONDS = 5  # for this long, a model that was seen loaded is taken to be


class Ollama(Dialect):
    unloads_models = shows_last_use = True

    def __init__(self, client: Client, settings: Settings) -> None:
        super().__init__(client, settings)
        self._local: tuple[set[str], float] = set(), -math.inf  # the models on its disk, and when
        self._loading: dict[str, asyncio.Task[Any]] = {}
        self._seen_loaded = "", 0.0  # a model, and when

    async def inspect(self, model: str | None) -> EngineInfo:
        models = await self._list()
        model = "" if self.settings.serves_one_program else EngineInfo(models).chosen(model)
        if not model or await self.is_hosted(model):
            return EngineInfo(models)
        await self._load(self._chat(model, [], {}))  # only then does Ollama tell its context
        loaded = (await self.loaded_models()).get(_full_name(model), LoadedModel())
        return EngineInfo(models, context_tokens=loaded.context)

    async def is_hosted(self, model: str) -> bool:
        """A copy of a cloud model may have any name, so only one that Ollama lists is local."""
        if time.monotonic() - self._local[1] > _LOADED_SECONDS:
            self._local = self._local[0], time.monotonic()
            with suppress(EngineError, AttributeError, LookupError, TypeError):
                await self._list()
        return is_cloud_model(model) or _full_name(model) not in self._local[0]

    async def prepare(self, call: Call) -> None:
        """Ollama unloads an idle model, and a draft that is aborted would abort the loading too."""
        model, (seen, seen_at) = call.model, self._seen_loaded
        is_relayed = isinstance(call.request, WireRequest)
        is_known = model == seen and time.monotonic() - seen_at <= _LOADED_SECONDS
        if is_known or is_cloud_model(model) or (is_relayed and not call.is_unsent):
            return
        is_missing = model in self._loading or _full_name(model) not in await self.loaded_models()
        if is_missing and not await self.is_hosted(model):
            await self._load(self._setup(model, call.request) | {"messages": []})
        self._seen_loaded = model, time.monotonic()

    def cache_name(self, model: str) -> str:
        return _full_name(model)

    def load_options(self, request: Request) -> Json:
        options = self._setup("", request).get("options", {})
        return {name: options[name] for name in _LOAD_OPTIONS if options.get(name) is not None}

    async def loaded_models(self) -> dict[str, LoadedModel]:
        loaded = {
            _full_name(each["name"]): LoadedModel(
                each.get("context_length"), each.get("expires_at")
            )
            for each in (await self.client.json("/api/ps"))["models"]
        }
        if _full_name(self._seen_loaded[0]) not in loaded:
            self._seen_loaded = "", 0.0
        return loaded

    async def unload(self, model: str) -> None:
        async with self.client.silence(self.client.seconds):
            await self.client.json("/api/generate", {"model": model, "keep_alive": 0})
            while _full_name(model) in await self.loaded_models():  # noqa: ASYNC110
                await asyncio.sleep(0.05)

    async def render(self, call: Call) -> str:
        await self.prepare(call)
        if not isinstance(request := call.request, WireRequest):
            return await self._render(self._chat(call.model, call.messages, {}))
        if request.wire not in (CHAT_COMPLETIONS, OLLAMA_CHAT):  # its other routes can't render
            return ""
        body = request.wire.warm_up(self.extras | request.current_body(), is_hosted=False)
        body = without(request.wire.form_fields, body) | {"stream": False}
        return await self._rendered(request.wire.path, body, call.headers_for(self.client))

    async def warm_prompt(self, call: Call) -> Finish:
        body = self._setup(call.model, call.request)
        body["options"] = body.get("options", {}) | {"num_predict": 1}
        raw, headers = (
            {"prompt": call.prompt, "raw": True, "stream": False},
            call.headers_for(self.client),
        )
        answer = await self.client.json("/api/generate", body | raw, headers=headers)
        nanoseconds = answer.get("prompt_eval_duration")
        usage = Usage(answer.get("prompt_eval_count"), prefill_ms=nanoseconds and nanoseconds / 1e6)
        return Finish("length", usage)

    def is_limited(self, call: Call) -> bool:
        is_native = call.request.is_plain_text
        return "num_predict" not in self.client.removed if is_native else super().is_limited(call)

    def stream(self, call: Call) -> AsyncGenerator[Event]:
        """Its own route takes its own settings, and the OpenAI one takes tools and images as is."""
        return self._stream_native(call) if call.request.is_plain_text else super().stream(call)

    async def _stream_native(self, call: Call) -> AsyncGenerator[Event]:
        options = {**call.options, "num_predict": call.request.sampling.max_tokens or -1}
        path, body = "/api/chat", self._chat(call.model, call.messages, options)
        if call.prefix:
            path, body = "/api/generate", await self._continuing(body)
        async with aclosing(self.client.stream(path, body, call.headers, lines)) as events:
            async for data in events:
                if error := (event := json.loads(data)).get("error"):
                    raise self.client.reported(ReportedError(error), body)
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

    async def _continuing(self, chat: Json) -> Json:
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
        return await self._rendered("/api/chat", chat | {"stream": False, "options": options})

    async def _rendered(
        self, path: str, body: Json, headers: Mapping[str, str] | None = None
    ) -> str:
        answer = await self.client.json(path, body | {"_debug_render_only": True}, headers=headers)
        debug = answer.get("_debug_info")
        return str(debug["rendered_template"]) if debug else ""

    async def _list(self) -> list[str]:
        listed = (await self.client.json("/api/tags"))["models"]
        local = {_full_name(each["name"]) for each in listed if not each.get("remote_host")}
        is_itself_hosted = self.client.name.endswith("ollama.com")
        self._local = set() if is_itself_hosted else local, time.monotonic()
        return [each["name"] for each in listed]

    async def _load(self, chat: Json) -> None:
        """A chat with no messages only loads the model. It goes on if its caller is cancelled."""
        if (model := chat["model"]) not in self._loading:
            asking = self.client.json("/api/chat", chat | {"stream": False}, loads_model=True)
            self._loading[model] = loading = asyncio.create_task(asking)
            loading.add_done_callback(lambda _: self._loading.pop(model))
            loading.add_done_callback(lambda task: task.cancelled() or task.exception())
        await asyncio.shield(self._loading[model])

    def _setup(self, model: str, request: Request) -> Json:
        """Return the fields with which this request has its model loaded. Its /v1 takes none."""
        if not isinstance(request, WireRequest):
            return without(["messages", "format", "think"], self._chat(model, [], {}))
        given = self.extras | request.body if request.wire is OLLAMA_CHAT else {}
        kept: Json = {name: given[name] for name in ("keep_alive", "shift") if name in given}
        return {"model": model, "options": as_object(given.get("options")), **kept}

    def _chat(self, model: str, messages: list[Any], options: Json) -> Json:
        extras = dict(self.extras)
        top = {name: extras.pop(name) for name in _TOP_LEVEL if name in extras}
        given = {**(extras.pop("options", None) or {}), **extras}
        options = without([name for name in given if given[name] is None], given | options)
        # Unless told not to, Ollama cuts a long prompt without a word. `shift` is left alone,
        # since some versions reload the model for each client that sets it differently.
        return {**top, "truncate": False, "model": model, "messages": messages, "options": options}


def _full_name(model: str) -> str:
    name = model.strip().lower().removesuffix(":local")
    name = name.removeprefix("registry.ollama.ai/").removeprefix("library/")
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"
