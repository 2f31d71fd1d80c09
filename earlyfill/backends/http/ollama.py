"""This is the dialect of Ollama."""

import asyncio
import json
import math
import re
import time
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, suppress
from typing import Any

from ...core import Event, Finish, Reasoning, Request, Text
from ...settings import is_cloud_model
from ...text import CLOSE, OPEN
from ...wire.chat_completions import CHAT_COMPLETIONS
from ...wire.events import lines
from ...wire.interface import Json, ReportedError, WireRequest
from ...wire.ollama import OLLAMA_CHAT, usage_in
from ...wire.parts import as_object, without
from .cache import LoadedModel
from .call import Call
from .dialect import Dialect, EngineInfo
from .errors import UNKNOWN_SHAPE, EngineError
from .profiles import Traits

_TOP_LEVEL = ("format", "keep_alive", "think")  # other settings go under `options`
_LOAD_OPTIONS = ("num_ctx", "num_batch", "num_gpu", "main_gpu", "num_thread", "use_mmap")
_LISTED_SECONDS = 5  # between two looks at the models on its disk
_WIDE_WINDOW = 16_384  # few prompts are longer
_LFM_START = "<|startoftext|>"


class Ollama(Dialect):
    unloads_models = True
    _local: tuple[set[str], float] = set(), -math.inf  # the models on its disk, and when

    async def inspect(self, model: str | None) -> EngineInfo:
        """Ollama tells a model's context only while that is loaded."""
        info = EngineInfo(await self._list())
        loaded = (await self.loaded_models()).get(_full_name(info.chosen(model)), LoadedModel())
        asked = self.load_options(Request.asking("")).get("num_ctx")
        return info._replace(
            context_tokens=min(filter(None, (asked, loaded.context)), default=None)
        )

    async def traits(self, model: str) -> Traits:
        about = (await self.client.json("/api/show", {"model": model})).get("model_info") or {}
        window = min((n for key, n in about.items() if key.endswith(".sliding_window")), default=0)
        is_hybrid = any(re.search(r"\.(ssm|shortconv|wkv|kda)\.", key) for key in about)
        is_plain = about and not (is_hybrid or 0 < window < _WIDE_WINDOW)
        if await self._runs_llama_server():
            return Traits("free" if is_plain else "checkpoints", checkpoint_tokens=1024)
        return Traits("free" if is_plain else "sparse" if is_hybrid else "none", 1664, False)

    async def is_hosted(self, model: str) -> bool:
        """A copy of a cloud model may have any name, so only one that Ollama lists is local."""
        if time.monotonic() - self._local[1] > _LISTED_SECONDS:
            self._local = self._local[0], time.monotonic()
            with suppress(EngineError, *UNKNOWN_SHAPE):
                await self._list()
        return is_cloud_model(model) or _full_name(model) not in self._local[0]

    async def load(self, call: Call) -> None:
        """A chat with no messages only loads the model."""
        chat = self._setup(call.model, call.request) | {"messages": [], "stream": False}
        await self.client.json("/api/chat", chat, is_slow=True)

    def cache_name(self, model: str) -> str:
        return _full_name(model)

    def load_options(self, request: Request) -> Json:
        options = self._setup("", request).get("options", {})
        return {name: options[name] for name in _LOAD_OPTIONS if options.get(name) is not None}

    async def loaded_models(self) -> dict[str, LoadedModel]:
        return {
            _full_name(each["name"]): LoadedModel(
                each.get("context_length"), each.get("expires_at")
            )
            for each in (await self.client.json("/api/ps"))["models"]
        }

    async def unload(self, model: str) -> None:
        async with self.client.silence(self.client.seconds):
            await self.client.json("/api/generate", {"model": model, "keep_alive": 0})
            while _full_name(model) in await self.loaded_models():  # noqa: ASYNC110
                await asyncio.sleep(0.05)

    async def render(self, call: Call) -> str:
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
        prompt = call.prompt
        # It drops this first token from a chat's prompt, and not from a raw one, and adds its own.
        if prompt.startswith(_LFM_START) and await self._runs_llama_server():
            prompt = prompt.removeprefix(_LFM_START)
        body |= {"prompt": prompt, "raw": True, "stream": False}
        headers = call.headers_for(self.client)
        answer = await self.client.json("/api/generate", body, headers=headers, is_slow=True)
        return Finish("length", usage_in(answer))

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
                    is_cut = event.get("done_reason") == "length"
                    yield Finish("length" if is_cut else "stop", usage_in(event))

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
        asked = body | {"_debug_render_only": True}
        answer = await self.client.json(path, asked, headers=headers, is_slow=True)
        debug = answer.get("_debug_info")
        return str(debug["rendered_template"]) if debug else ""

    async def _list(self) -> list[str]:
        listed = (await self.client.json("/api/tags"))["models"]
        local = {_full_name(each["name"]) for each in listed if not each.get("remote_host")}
        is_itself_hosted = self.client.name.endswith("ollama.com")
        self._local = set() if is_itself_hosted else local, time.monotonic()
        return [each["name"] for each in listed]

    async def _runs_llama_server(self) -> bool:
        version = (await self.client.json("/api/version"))["version"]
        numbers = tuple(map(int, re.findall(r"\d+", version)))
        return not (0, 0, 0) < numbers < (0, 30)  # a build from source says 0.0.0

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
