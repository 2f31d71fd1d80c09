"""llama.cpp's server."""

from collections.abc import AsyncGenerator
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from ....core import Event, Finish, Usage
from .interface import Call, EngineInfo
from .openai import OpenAi


class LlamaServer(OpenAi):
    api = "/v1"
    warms_open_ended = True
    step_chars = 0  # a warm-up here computes nothing but the new text
    cache_advice = (
        "Start llama-server without --no-cache-prompt, and with --swa-full for a sliding window."
    )

    async def inspect(self, model: str | None) -> EngineInfo:
        props = await self.http.json("/props")
        info = await super().inspect(model)
        if "total_slots" not in props:  # a router, which has a server for each model
            if not (model := info.chosen(model)):
                return info
            props = await self.http.json(f"/props?model={quote(model)}", loads_model=True)
        context = props["default_generation_settings"]["n_ctx"]
        return info._replace(slots=props["total_slots"], context_tokens=context)

    def additions(self, call: Call) -> dict[str, Any]:
        return {"id_slot": call.slot if self.names_slots and call.slot is not None else -1}

    async def render(self, call: Call) -> str:
        chat = {**self.extras, "model": call.model, "messages": call.messages}
        return str((await self.http.json("/apply-template", chat))["prompt"])

    def stream(self, call: Call) -> AsyncGenerator[Event]:
        return self._warm_open_ended(call) if call.open_ended else super().stream(call)

    async def _warm_open_ended(self, call: Call) -> AsyncGenerator[Event]:
        """The chat route would compute the template's closing tokens again for every word."""
        text = call.request.messages[-1].text
        marked = replace(call, request=call.request.with_last_text(text + call.id))  # at its end
        prompt = (await self.render(marked)).partition(call.id)[0]
        body = {
            "model": call.model,
            "prompt": prompt.rstrip() if text.strip() else prompt,
            "n_predict": 0,
            **self.additions(call),
        }
        timings = (await self.http.json("/completion", self.extras | body, call.headers))["timings"]
        reused = timings["cache_n"]
        yield Finish("length", Usage(reused + timings["prompt_n"], reused))

    async def save(self, model: str, slot: int, name: str) -> None:
        await self.http.json(f"/slots/{slot}?action=save", {"model": model, "filename": name})

    async def restore(self, model: str, slot: int, name: str) -> None:
        await self.http.json(f"/slots/{slot}?action=restore", {"model": model, "filename": name})
