"""This is the dialect of llama.cpp's server."""

from collections.abc import AsyncGenerator
from dataclasses import replace
from urllib.parse import quote

from ...core import Event, Finish, Usage
from ...wire.chat_completions import CHAT_COMPLETIONS
from ...wire.interface import Json, WireRequest
from .call import Call
from .dialect import Dialect, EngineInfo, LoadedModel


class LlamaServer(Dialect):
    names_slots = warms_open_ended = True

    async def inspect(self, model: str | None) -> EngineInfo:
        props = await self.client.json("/props")
        info = await super().inspect(model)
        self.unloads_models = "total_slots" not in props
        # Left to itself, the engine finds the slot that an earlier launch has used.
        self.names_slots &= not self.settings.serves_one_program
        if self.unloads_models:  # it is a router, which has a server for each model
            if self.settings.serves_one_program or not (model := info.chosen(model)):
                return info
            props = await self.client.json(f"/props?model={quote(model)}", loads_model=True)
        context = props["default_generation_settings"]["n_ctx"]
        return info._replace(slots=props["total_slots"], context_tokens=context)

    def steer(self, call: Call, body: Json) -> Json:
        return {"id_slot": call.slot if self.names_slots and call.slot is not None else -1} | body

    def cache_name(self, model: str) -> str:
        return model if self.unloads_models else ""  # a single model answers to any name

    async def loaded_models(self) -> dict[str, LoadedModel] | None:
        if not self.unloads_models:
            return None
        listed = (await self.client.json("/v1/models"))["data"]
        return {m["id"]: LoadedModel() for m in listed if m["status"]["value"] != "unloaded"}

    async def render(self, call: Call) -> str:
        if isinstance(call.request, WireRequest):
            if call.request.wire is not CHAT_COMPLETIONS:  # it renders no other API's requests
                return ""
            chat = self.extras | call.request.current_body()
        else:
            chat = self.extras | {"model": call.model, "messages": call.messages}
        rendered = await self.client.json(
            "/apply-template",
            chat,
            headers=call.headers_for(self.client),
            loads_model=self.unloads_models,
        )
        return str(rendered["prompt"])

    async def warm_prompt(self, call: Call) -> Finish:
        sent = call.request.body if isinstance(call.request, WireRequest) else {}
        steering = {name: sent[name] for name in ("id_slot", "lora") if name in sent}
        body = {"model": call.model, "prompt": call.prompt, "n_predict": 0}
        body = self.steer(call, self.extras | steering | body)
        timings = (
            await self.client.json("/completion", body, headers=call.headers_for(self.client))
        )["timings"]
        reused = timings["cache_n"]
        return Finish("length", Usage(reused + timings["prompt_n"], reused))

    def stream(self, call: Call) -> AsyncGenerator[Event]:
        return self._warm_open_ended(call) if call.open_ended else super().stream(call)

    async def _warm_open_ended(self, call: Call) -> AsyncGenerator[Event]:
        """The chat route would compute the template's closing tokens again for every word."""
        text = call.request.messages[-1].text
        marked = replace(call, request=call.request.with_last_text(text + call.id))  # at its end
        prompt = (await self.render(marked)).partition(call.id)[0]
        yield await self.warm_prompt(
            replace(call, prompt=prompt.rstrip() if text.strip() else prompt)
        )

    async def save(self, model: str, slot: int, name: str) -> None:
        await self.client.json(f"/slots/{slot}?action=save", {"model": model, "filename": name})

    async def restore(self, model: str, slot: int, name: str) -> None:
        await self.client.json(f"/slots/{slot}?action=restore", {"model": model, "filename": name})
