"""This module asks an engine how its template writes a prompt, and probes what it can't say."""

import asyncio
import logging
import math
import re
import time
from contextlib import aclosing, suppress
from dataclasses import replace
from uuid import uuid4

from ...core import Reasoning, Request, Sampling, Text
from ...text import CLOSE, OPEN
from .call import Call
from .dialect import Dialect
from .errors import UNKNOWN_SHAPE, EngineError

log = logging.getLogger(__name__)

_QUESTION = "What is 2 + 2? Answer in one word."
_TOKENS = 1024
_PROBE_SECONDS = 300  # between two probes that replies have prompted
_MARK = f"m{uuid4().hex}"
_IMAGE = re.compile(r"\[img-\d|<__media")  # a plain prompt can't carry what these stand for


class Template:
    """A template may open `<think>` and leave that unmarked. Only our own question decides that.

    A user could make any model write a closing tag.
    """

    def __init__(self, dialect: Dialect) -> None:
        self._dialect, self.system = dialect, dialect.settings.system_prompt
        self._request = Request.asking(_QUESTION, self.system, sampling=Sampling(_TOKENS))
        self._probed = -math.inf
        self.probing: asyncio.Task[None] | None = None
        self.tokens_before_text, self.tokens_after_text = 0, 32  # in a first message, if unmeasured

    async def render_prefix(self, call: Call, ends_in_system: bool) -> str:
        """Return the real prompt's start, wherever the template puts the tools, or else ""."""
        *earlier, last = call.request.messages
        if ends_in_system:
            earlier[-1] = earlier[-1].with_text(earlier[-1].text + _MARK)
        marked = replace(call.request, messages=(*earlier, last.with_text(_MARK)))
        prompt = await self._dialect.render(replace(call, request=marked))
        prefix, mark, _ = prompt.partition(_MARK)
        if ends_in_system:  # its last word may go on
            prefix = prefix.rpartition(" ")[0] or prefix
        return prefix if mark and not _IMAGE.search(prefix) else ""

    async def learn(self, model: str, may_probe: bool) -> None:
        """Find out what our own chat needs to know. Most templates take no request for that."""
        dialect, prompt = self._dialect, ""
        with suppress(EngineError, *UNKNOWN_SHAPE):  # not every version has these routes
            call = Call(model, self._request.with_last_text(_MARK))
            prompt = await dialect.render(call) if may_probe else ""
            before, _, after = prompt.partition(_MARK)
            if counts := prompt and await dialect.count_tokens(model, before, after):
                self.tokens_before_text, self.tokens_after_text = counts
        if may_probe and (prompt.rstrip().endswith(OPEN) or dialect.opens_reasoning):
            await self._probe(model)
        if dialect.settings.uses_prefixes:  # some versions of llama-server send one back
            request = replace(self._request, sampling=Sampling(1), reply_prefix="Zq7:")
            events = dialect.stream(Call(model, request))
            text = "".join([each.text async for each in events if isinstance(each, Text)])
            dialect.echoes_prefix = text.startswith("Zq7:")

    def after_reply(self, model: str, text: str, is_whole: bool) -> None:
        """Probe if a tag was closed that nobody opened, or one that we opened never was."""
        before, closed, _ = text.partition(CLOSE)
        if OPEN in before:
            is_surprise = self._dialect.opens_reasoning and is_whole and not closed
        else:
            is_surprise = bool(closed) and not self._dialect.opens_reasoning
        if is_surprise and time.monotonic() - self._probed > _PROBE_SECONDS:
            self._probed, self.probing = time.monotonic(), asyncio.create_task(self._probe(model))

    async def _probe(self, model: str) -> None:
        try:
            async with asyncio.timeout(self._dialect.client.seconds):
                self._dialect.opens_reasoning = await self._closes_unopened(model)
        except (EngineError, TimeoutError, *UNKNOWN_SHAPE):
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
