"""What vLLM and SGLang have in common: all requests share one prefix cache, split by salt."""

from contextlib import suppress
from typing import Any

from ..http import EngineError
from .interface import Call
from .openai import OpenAi


class SharedCache(OpenAi):
    api = "/v1"
    cache_per_slot = False
    salts_cache = True
    step_chars = 4

    def additions(self, call: Call) -> dict[str, Any]:
        going_on = {"continue_final_message": True, "add_generation_prompt": False}
        return {"cache_salt": call.salt, **(going_on if call.sampling.prefix else {})}

    async def optional(self, path: str) -> str:
        """A router in front of the engine may not pass its other routes on."""
        with suppress(EngineError):
            return await self.http.text(path)
        return ""
