"""This module finds what a slot lacks of a prompt's prefix: the system prompt, tools and history.

The engine renders the real request with its own template, and the pieces are cut from that text.
So each is a true start of the real prompt, wherever the template puts the tools.
"""

import re
from dataclasses import dataclass, field, replace
from uuid import uuid4

from ...core import Request
from .call import Call
from .contents import Contents, PromptHashes
from .errors import EngineError
from .replica import Replica

SHORT_CHARS = 256
_MARK = f"m{uuid4().hex}"
_IMAGE = re.compile(r"\[img-\d|<__media")  # a plain prompt can't carry what these stand for


@dataclass
class RenderedPrefix:
    request: Request  # with no text in its last message
    prompt: str = ""  # empty if the engine can't render
    hashes: PromptHashes = field(default_factory=PromptHashes)
    cached_chars: int = 0
    is_whole: bool = False  # if not, only a whole request can warm the rest
    warmed_chars: int = 0  # those that our warm-ups have added to the cache

    @property
    def is_cached(self) -> bool:
        return self.cached_chars >= len(self.prompt)

    def is_for(self, request: Request) -> bool:
        return request.with_last_text("") == self.request


def is_short(request: Request) -> bool:
    """Tell whether its prefix takes less time to compute than to render."""
    chars = sum(len(each.text) for each in request.messages[:-1])
    return chars < SHORT_CHARS and not request.tools


async def render_prefix(
    replica: Replica, request: Request, slot: int | None, ends_in_system: bool
) -> RenderedPrefix:
    """Render the request's prefix, and measure it against what is cached for this slot."""
    bare = request.with_last_text("")
    messages = bare.with_last_text(_MARK).messages
    if ends_in_system:
        *earlier, cut, blank = messages
        messages = (*earlier, cut.with_text(cut.text + _MARK), blank)
    marked = Call(replica.model_for(request), replace(request, messages=messages))
    prompt, mark, _ = (await _render(replica, marked)).partition(_MARK)
    if not mark:
        return RenderedPrefix(bare)
    prompt, *beyond = _IMAGE.split(prompt.rstrip(" "), maxsplit=1)
    hashes, dialect = PromptHashes.of(prompt), replica.dialect
    # An engine that picks the slot itself takes the one with the longest common prefix.
    places = replica.slots.contents(replica.cache_name(bare), slot if dialect.names_slots else None)
    cached = [hashes.shared_chars(await _hashes(replica, each)) for each in places]
    return RenderedPrefix(bare, prompt, hashes, max(cached, default=0), is_whole=not beyond)


async def _hashes(replica: Replica, contents: Contents) -> PromptHashes:
    if contents.sent:
        prompt = await _render(replica, contents.sent)
        contents.prompt = PromptHashes.of(prompt + contents.reply)
        contents.sent, contents.reply = None, ""
    return contents.prompt


async def _render(replica: Replica, call: Call) -> str:
    try:
        with replica.residence.using(call):
            return await replica.dialect.render(replace(call, is_unsent=True))
    except (EngineError, AttributeError, LookupError, TypeError):
        return ""  # the request that follows finds out whether the engine is unwell
