"""A call is one request to an engine: what it asks, why, and where in the engine it should run."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, Self
from uuid import uuid4

from ...core import Image, Message, Request, Sampling, Text, ToolCall
from ...wire.interface import Json, WireRequest
from ..interface import Control
from .client import Client

# The shapes of ChatML, Llama, DeepSeek, Mistral and Gemma.
_CONTROL_TOKEN = re.compile(
    r"(<)(?=[|｜][^<>\s]+>|[^<>\s]+[|｜]>|/?s>|(?:bos|eos|pad|unk|(?:start|end)_of_\w+)>|</?SYS>>)"
    r"|(\[)(?=/?(?:INST|SYSTEM_PROMPT|AVAILABLE_TOOLS|TOOL_CALLS|TOOL_RESULTS)\])"
)
_IN_PLACE_OF_NOTHING = {"user": ".", "assistant": "…"}  # many engines refuse an empty message


@dataclass(frozen=True)
class Call:
    model: str
    request: Request
    purpose: Literal["reply", "draft", "warm_up"] = "reply"
    control: Control | None = None  # takes the answer, if anybody wants it
    is_unsent: bool = False  # nobody is waiting for it, so it gives way
    pay_again: Callable[[], bool] = lambda: True  # is asked before it is sent a second time
    slot: int | None = None
    salt: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    prompt: str = ""  # a warm-up may be for just this start of the rendered request
    left_out: frozenset[str] = frozenset()  # fields of ours that the engine refuses
    fills_context: bool = False  # it has no room for `max_tokens`, so that isn't sent
    id: str = field(default_factory=lambda: uuid4().hex)

    def as_warm_up(self) -> Self:
        """Return the least that makes an engine cache the prompt."""
        request = replace(self.request, sampling=Sampling(max_tokens=1), reply_prefix="")
        return replace(self, request=request, purpose="warm_up", control=None, id=uuid4().hex)

    def headers_for(self, client: Client) -> Mapping[str, str]:
        """Return ours, with those of the application whose request it is."""
        if not isinstance(request := self.request, WireRequest):
            return self.headers
        is_early = self.is_unsent or self.purpose == "warm_up"
        ours = {name.lower(): value for name, value in self.headers.items()}
        return ours | client.headers_for(request.envelope, is_early, request.wire.path)

    @property
    def prefix(self) -> str:
        return self.request.reply_prefix.rstrip()  # a prompt that ends in a space harms the reply

    @property
    def messages(self) -> list[Json]:
        """Return them in OpenAI's format, which for plain text is every engine's."""
        begun = [Message("assistant", self.prefix)] if self.prefix else []
        return [_as_dict(message) for message in (*self.request.messages, *begun)]

    @property
    def options(self) -> Json:
        """Return the sampling that was asked for, but for the length and the stop strings."""
        sampling = self.request.sampling
        given = {
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "seed": None if sampling.seed is None else sampling.seed % 2**31,
        }
        return {name: value for name, value in given.items() if value is not None}


def defused(text: str) -> str:
    """Engines parse control tokens anywhere. A zero-width space keeps typed ones as text."""
    return _CONTROL_TOKEN.sub("\\g<0>\u200b", text)


def _as_dict(message: Message) -> Json:
    fields: Json = {"role": message.role, "content": defused(message.text)}
    if all(isinstance(part, Text) for part in message.parts) and not message.text.strip():
        fields["content"] = _IN_PLACE_OF_NOTHING.get(message.role, message.text)
    if any(isinstance(part, Image) for part in message.parts):
        fields["content"] = [
            {"type": "image_url", "image_url": {"url": part.url}}
            if isinstance(part, Image)
            else {"type": "text", "text": defused(part.text)}
            for part in message.parts
            if isinstance(part, Text | Image)
        ]
    for part in message.parts:
        if isinstance(part, ToolCall):
            function = {"name": part.name, "arguments": defused(part.arguments)}
            call = {"id": part.id, "type": "function", "function": function}
            fields.setdefault("tool_calls", []).append(call)
    return fields | ({"tool_call_id": message.tool_call_id} if message.tool_call_id else {})
