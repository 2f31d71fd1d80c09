"""In vLLM and SGLang, all requests share one prefix cache that is split by salt."""

import json
import re
from contextlib import suppress

from ...wire.interface import Json
from ...wire.parts import without
from .call import Call
from .dialect import Dialect, EngineInfo
from .errors import EngineError


class _SharedCache(Dialect):
    def steer(self, call: Call, body: Json) -> Json:
        going_on = {"continue_final_message": True, "add_generation_prompt": False}
        salt = {"cache_salt": call.salt} if call.salt and not body.get("cache_salt") else {}
        return body | salt | (going_on if call.prefix else {})

    async def optional(self, path: str) -> str:
        """A router in front of the engine may not pass its other routes on."""
        with suppress(EngineError):
            return await self.client.text(path)
        return ""


class Vllm(_SharedCache):
    async def inspect(self, model: str | None) -> EngineInfo:
        info = await super().inspect(model)
        block = re.search(r'[{,]block_size="(\d+)"', await self.optional("/metrics"))
        return info._replace(block_tokens=int(block[1]) if block else 16)

    def steer(self, call: Call, body: Json) -> Json:
        given = body["priority"] if type(body.get("priority")) is int else 0
        later = {"priority": max(given, 0) + 1} if call.is_unsent else {}  # lower runs first
        return super().steer(call, body) | later

    async def render(self, call: Call) -> str:
        chat = {**self.extras, "model": call.model, "messages": call.messages}
        tokens = {
            "model": call.model,
            "tokens": (await self.client.json("/tokenize", chat))["tokens"],
        }
        return str((await self.client.json("/detokenize", tokens))["prompt"])


class Sglang(_SharedCache):
    _about: Json | None = None  # its settings, if it heeds priorities

    async def inspect(self, model: str | None) -> EngineInfo:
        info = await super().inspect(model)
        about = json.loads(await self.optional("/get_server_info") or "{}")
        self._about = about if about.get("enable_priority_scheduling") else None
        slots, block = about.get("max_running_requests"), about.get("page_size") or 1
        return info._replace(slots=slots, block_tokens=block)

    def steer(self, call: Call, body: Json) -> Json:
        """A request without a priority gets the lowest of all, unless the engine has a default."""
        body = {"rid": call.id} | super().steer(call, body)
        if not self._about:
            return body
        default = self._about.get("default_priority_value")
        if default is None:  # any priority then pre-empts a draft
            return without(["priority"], body) if call.is_unsent else {"priority": 1} | body
        gap = self._about.get("priority_scheduling_preemption_threshold", 10) + 1
        lower = gap if self._about.get("schedule_low_priority_values_first") else -gap
        return body | {"priority": default + lower} if call.is_unsent else body

    async def abort(self, call: Call) -> None:
        await self.client.text("/abort_request", {"rid": call.id})
