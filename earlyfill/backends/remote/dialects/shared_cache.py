"""vLLM and SGLang, where all requests share one prefix cache that is split by salt."""

import json
import re
from contextlib import suppress
from typing import Any

from ..errors import EngineError
from .interface import Call, EngineInfo
from .openai import OpenAi


class _SharedCache(OpenAi):
    api = "/v1"
    cache_per_slot = False
    salts_cache = True
    step_chars = 4

    def additions(self, call: Call) -> dict[str, Any]:
        going_on = {"continue_final_message": True, "add_generation_prompt": False}
        return {"cache_salt": call.salt, **(going_on if call.prefix else {})}

    async def optional(self, path: str) -> str:
        """A router in front of the engine may not pass its other routes on."""
        with suppress(EngineError):
            return await self.http.text(path)
        return ""


class Vllm(_SharedCache):
    cache_advice = "Start vLLM with --enable-prefix-caching and --enable-prompt-tokens-details."

    async def inspect(self, model: str | None) -> EngineInfo:
        info = await super().inspect(model)
        block = re.search(r'[{,]block_size="(\d+)"', await self.optional("/metrics"))
        return info._replace(block_tokens=int(block[1]) if block else 16)

    def additions(self, call: Call) -> dict[str, Any]:
        later = {"priority": 1} if call.speculative else {}  # lower runs first
        return super().additions(call) | later

    async def render(self, call: Call) -> str:
        chat = {**self.extras, "model": call.model, "messages": call.messages}
        tokens = {
            "model": call.model,
            "tokens": (await self.http.json("/tokenize", chat))["tokens"],
        }
        return str((await self.http.json("/detokenize", tokens))["prompt"])


class Sglang(_SharedCache):
    cache_advice = "Start SGLang without --disable-radix-cache, and with --enable-cache-report."
    _takes_priority = False

    async def inspect(self, model: str | None) -> EngineInfo:
        info = await super().inspect(model)
        about = json.loads(await self.optional("/get_server_info") or "{}")
        self._takes_priority = bool(about.get("enable_priority_scheduling"))
        slots, block = about.get("max_running_requests"), about.get("page_size") or 1
        return info._replace(slots=slots, block_tokens=block)

    def additions(self, call: Call) -> dict[str, Any]:
        priority = {"priority": 0 if call.speculative else 1}  # higher runs first
        fields = super().additions(call) | {"rid": call.id}
        return fields | priority if self._takes_priority else fields

    async def abort(self, call: Call) -> None:
        await self.http.text("/abort_request", {"rid": call.id})
