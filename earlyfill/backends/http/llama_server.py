"""This is the dialect of llama.cpp's server."""

import asyncio
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from ...core import Finish, Usage
from ...wire.interface import Json, WireRequest
from .as_chat import as_chat
from .cache import LoadedModel
from .call import Call
from .dialect import Dialect, EngineInfo
from .errors import UNKNOWN_SHAPE, EngineError

_DEFAULT_SLOTS = 4
_LIMITS = ("n_predict", "max_tokens", "max_completion_tokens", "max_output_tokens")


class LlamaServer(Dialect):
    abort_seconds = 30
    _slots, is_early_build = 1, False
    _sent: tuple[int, ...] = ()  # hashes of the last raw prompts

    async def inspect(self, model: str | None) -> EngineInfo:
        props = await self.client.json("/props")
        info = await super().inspect(model)
        self.unloads_models = "total_slots" not in props
        self.is_early_build = "webui" in props  # of mid-2026 or before
        if self.unloads_models:  # it is a router, which has a server for each model
            if (model := info.chosen(model)) not in await self.loaded_models():
                return info
            props = await self.client.json(f"/props?model={quote(model)}", is_slow=True)
        # Without -np it clears idle slots, and only a request that names none gets one back.
        self._slots = slots = props["total_slots"]
        self.names_slots = slots not in (1, _DEFAULT_SLOTS)
        return info._replace(
            slots=slots, context_tokens=props["default_generation_settings"]["n_ctx"]
        )

    def steer(self, call: Call, body: Json) -> Json:
        if self.is_early_build and call.purpose == "warm_up" and not self.settings.prefill_url:
            # With a hybrid, such a build aborts at a prompt that is exactly what its slot holds.
            # A second token of output rules that out, so only new text goes without one.
            is_new = call.prompt and call.request.last_text and hash(call.prompt) not in self._sent
            self._sent = (*self._sent[-255:], hash(call.prompt))
            body = body if is_new else body | dict.fromkeys(body.keys() & _LIMITS, 2)
        return body if call.slot is None else {"id_slot": call.slot} | body

    def cache_name(self, model: str) -> str:
        return model if self.unloads_models else ""  # a single model answers to any name

    async def loaded_models(self) -> dict[str, LoadedModel]:
        if self.unloads_models:
            listed = (await self.client.json("/v1/models"))["data"]
            gone = ("unloaded", "sleeping")
            return {m["id"]: LoadedModel() for m in listed if m["status"]["value"] not in gone}
        if (process := await self.process("")) is None:  # /slots would wake it
            return {}
        tasks = None
        with suppress(EngineError, *UNKNOWN_SHAPE):  # that route may be turned off
            slots = await self.client.json("/slots")
            tasks = " ".join(str(each["id_task"]) for each in slots if each.get("id_task", -1) >= 0)
        return {"": LoadedModel(last_use=tasks, process=process)}

    async def process(self, model: str) -> str | None:
        """It draws this marker at each start."""
        if self.unloads_models:
            return await super().process(model)
        props = await self.client.json("/props")
        return None if props.get("is_sleeping") else str(props.get("media_marker", ""))

    async def load(self, call: Call) -> None:
        await self.client.json(f"/props?model={quote(call.model)}", is_slow=True)

    async def abort(self, call: Call) -> None:
        """It notices a hang-up late, and until then would give the next request a cold slot."""

        async def running() -> list[Any]:
            slots = await self.client.json(f"/slots?model={quote(call.model)}")
            return [each["id_task"] for each in slots if each["is_processing"]]

        if call.is_unsent and call.slot is None and self._slots > 1:
            with suppress(*UNKNOWN_SHAPE, ValueError):
                newest, loop = max(await running()), asyncio.get_running_loop()
                deadline = loop.time() + 1.2  # it looks once a second, so a later one is not ours
                while loop.time() < deadline and newest in await running():  # noqa: ASYNC110
                    await asyncio.sleep(0.005)

    async def count_tokens(self, model: str, *texts: str) -> list[int]:
        bodies = ({"model": model, "content": each} for each in texts)
        return [len((await self.client.json("/tokenize", each))["tokens"]) for each in bodies]

    async def render(self, call: Call) -> str:
        if isinstance(call.request, WireRequest):
            wire = call.request.wire
            if not (chat := as_chat(wire, call.request.current_body())):
                return ""
            chat = self.extras | chat if wire.takes_backend_options else chat
        else:
            chat = self.extras | {"model": call.model, "messages": call.messages}
        rendered = await self.client.json(
            "/apply-template",
            chat,
            headers=call.headers_for(self.client),
            is_slow=self.unloads_models,
        )
        return str(rendered["prompt"])

    async def warm_prompt(self, call: Call) -> Finish:
        sent = call.request.body if isinstance(call.request, WireRequest) else {}
        steering = {name: sent[name] for name in ("id_slot", "lora") if name in sent}
        body = {"model": call.model, "prompt": call.prompt, "n_predict": 0}
        body = self.steer(call, self.extras | steering | body)
        headers = call.headers_for(self.client)
        answer = await self.client.json("/completion", body, headers=headers, is_slow=True)
        reused, new, ms = (answer["timings"].get(n) for n in ("cache_n", "prompt_n", "prompt_ms"))
        return Finish("length", Usage(reused + new, reused, prefill_ms=ms))
