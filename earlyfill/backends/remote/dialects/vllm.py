"""vLLM."""

import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from ..http import EngineError
from .interface import Call, End, EngineInfo, Piece
from .shared_cache import SharedCache


class Vllm(SharedCache):
    cache_advice = "Start vLLM with --enable-prefix-caching and --enable-prompt-tokens-details."
    _takes_priority = True

    async def inspect(self, model: str | None) -> EngineInfo:
        facts = await super().inspect(model)
        block = re.search(r'[{,]block_size="(\d+)"', await self.optional("/metrics"))
        return facts._replace(block_tokens=int(block[1]) if block else 16)

    def additions(self, call: Call) -> dict[str, Any]:
        later = call.speculative and self._takes_priority
        return super().additions(call) | ({"priority": 1} if later else {})  # lower runs first

    async def stream(self, call: Call) -> AsyncGenerator[Piece | End]:
        try:
            async with aclosing(super().stream(call)) as events:
                async for event in events:
                    yield event
        except EngineError as error:
            if "priority scheduling" in error.detail.lower():  # it wasn't started with that policy
                self._takes_priority = False
            raise
