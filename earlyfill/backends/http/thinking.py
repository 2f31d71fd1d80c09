"""A probe finds out whether an engine's template opens `<think>`, and leaves that unmarked."""

import asyncio
import logging
import math
import time
from contextlib import aclosing

from ...core import Reasoning, Request, Sampling, Text
from ...text import CLOSE, OPEN
from .call import Call
from .dialect import Dialect
from .errors import EngineError

log = logging.getLogger(__name__)

_QUESTION = "What is 2 + 2? Answer in one word."
_TOKENS = 1024
_PROBE_SECONDS = 300  # between two probes that replies have prompted


class ThinkingProbe:
    """Only our own question decides. A user could make any model write a closing tag."""

    def __init__(self, dialect: Dialect, system: str | None, timeout: float) -> None:
        self._dialect, self._timeout = dialect, timeout
        self._request = Request.asking(_QUESTION, system, sampling=Sampling(_TOKENS))
        self._probed = -math.inf
        self.running: asyncio.Task[None] | None = None

    async def at_connect(self, model: str) -> None:
        try:
            prompt = await self._dialect.render(Call(model, self._request))
        except (EngineError, LookupError, TypeError):  # not every version has the route
            prompt = ""
        if prompt.rstrip().endswith(OPEN) or self._dialect.opens_reasoning:
            await self._probe(model)

    def after_reply(self, model: str, text: str, is_whole: bool) -> None:
        """Probe if a tag was closed that nobody opened, or one that we opened never was."""
        before, closed, _ = text.partition(CLOSE)
        if OPEN in before:
            is_surprise = self._dialect.opens_reasoning and is_whole and not closed
        else:
            is_surprise = bool(closed) and not self._dialect.opens_reasoning
        if is_surprise and time.monotonic() - self._probed > _PROBE_SECONDS:
            self._probed, self.running = time.monotonic(), asyncio.create_task(self._probe(model))

    async def _probe(self, model: str) -> None:
        try:
            async with asyncio.timeout(self._timeout):
                self._dialect.opens_reasoning = await self._closes_unopened(model)
        except (EngineError, TimeoutError, AttributeError, LookupError, TypeError):
            log.warning(
                "Can't tell whether the template at %s opens %s", self._dialect.client.name, OPEN
            )

    async def _closes_unopened(self, model: str) -> bool:
        text, call = "", Call(model, self._request, left_out=self._dialect.refused_fields)
        async with aclosing(self._dialect.stream(call)) as events:
            async for event in events:
                text += event.text if isinstance(event, Text) else ""
                if isinstance(event, Reasoning) or OPEN in text:
                    return False
                if CLOSE in text:
                    return True
        return False
