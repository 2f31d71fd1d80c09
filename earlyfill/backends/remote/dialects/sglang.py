"""SGLang."""

import json
from typing import Any

from .interface import Call, EngineInfo
from .shared_cache import SharedCache


class Sglang(SharedCache):
    cache_advice = "Start SGLang without --disable-radix-cache, and with --enable-cache-report."
    _takes_priority = False

    async def inspect(self, model: str | None) -> EngineInfo:
        facts = await super().inspect(model)
        about = json.loads(await self.optional("/get_server_info") or "{}")
        self._takes_priority = bool(about.get("enable_priority_scheduling"))
        slots, block = about.get("max_running_requests"), about.get("page_size") or 1
        return facts._replace(slots=slots, block_tokens=block)

    def additions(self, call: Call) -> dict[str, Any]:
        priority = {"priority": 0 if call.speculative else 1}  # higher runs first
        fields = super().additions(call) | {"rid": call.id}
        return fields | priority if self._takes_priority else fields

    async def abort(self, call: Call) -> None:
        await self.http.text("/abort_request", {"rid": call.id})
