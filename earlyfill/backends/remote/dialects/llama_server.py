"""llama.cpp's server."""

from collections.abc import AsyncGenerator
from typing import Any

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
        context = props["default_generation_settings"]["n_ctx"]
        return info._replace(slots=props["total_slots"], context_tokens=context)

    def additions(self, call: Call) -> dict[str, Any]:
        return {"id_slot": -1 if call.slot is None else call.slot}

    def stream(self, call: Call) -> AsyncGenerator[Event]:
        return self._warm_open_ended(call) if call.open_ended else super().stream(call)

    async def _warm_open_ended(self, call: Call) -> AsyncGenerator[Event]:
        """The chat route would compute the template's closing tokens again for every word."""
        messages, text = call.messages, call.messages[-1]["content"].strip()
        messages[-1]["content"] += call.id  # marks where the text ends
        rendered = await self.http.json("/apply-template", {**self.extras, "messages": messages})
        prompt = rendered["prompt"].partition(call.id)[0]
        body = {
            "prompt": prompt.rstrip() if text else prompt,
            "n_predict": 0,
            **self.additions(call),
        }
        timings = (await self.http.json("/completion", self.extras | body, call.headers))["timings"]
        reused = timings["cache_n"]
        yield Finish("length", Usage(reused + timings["prompt_n"], reused))

    async def save(self, slot: int, name: str) -> None:
        await self.http.json(f"/slots/{slot}?action=save", {"filename": name})

    async def restore(self, slot: int, name: str) -> None:
        await self.http.json(f"/slots/{slot}?action=restore", {"filename": name})
