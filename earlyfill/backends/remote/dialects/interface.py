"""What differs between engines: how to ask, and what each can do."""

import asyncio
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, TypeAlias
from uuid import uuid4

from ....core import (
    Event,
    Finish,
    Image,
    Message,
    Piece,
    Reasoning,
    Relayed,
    Request,
    Sampling,
    Text,
    ToolCall,
)
from ....settings import Settings
from ....text import well_formed
from ..http import EngineError, Http

# The shapes of ChatML, Llama, DeepSeek, Mistral and Gemma.
_CONTROL_TOKEN = re.compile(
    r"(<)(?=[|｜][^<>\s]+>|[^<>\s]+[|｜]>|/?s>|(?:bos|eos|pad|unk|(?:start|end)_of_\w+)>|</?SYS>>)"
    r"|(\[)(?=/?(?:INST|SYSTEM_PROMPT|AVAILABLE_TOOLS|TOOL_CALLS|TOOL_RESULTS)\])"
)


Emit: TypeAlias = Callable[[Piece], None]


class EngineInfo(NamedTuple):
    models: list[str]
    slots: int | None = None
    context_tokens: int | None = None
    block_tokens: int = 1  # its cache is reused in whole blocks


def warm_up_for(request: Request) -> Request:
    """The least that makes an engine cache the prompt."""
    one_token = Sampling(max_tokens=1, temperature=0, seed=0)
    return replace(request, sampling=one_token, reply_prefix="")


@dataclass(frozen=True)
class Call:
    """A request, and where in the engine it should run."""

    model: str
    request: Request
    slot: int | None = None
    salt: str = "earlyfill"
    headers: Mapping[str, str] = field(default_factory=dict)
    speculative: bool = False
    open_ended: bool = False  # a warm-up that leaves out the tokens that close the turn
    id: str = field(default_factory=lambda: uuid4().hex)

    @property
    def prefix(self) -> str:
        return self.request.reply_prefix.rstrip()  # a prompt that ends in a space harms the reply

    @property
    def messages(self) -> list[dict[str, Any]]:
        """In OpenAI's format, which for plain text is every engine's."""
        begun = [Message("assistant", self.prefix)] if self.prefix else []
        return [_as_dict(message) for message in (*self.request.messages, *begun)]

    @property
    def options(self) -> dict[str, Any]:
        """The sampling that was asked for, but for the length, whose name varies."""
        sampling = self.request.sampling
        given = {
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "seed": None if sampling.seed is None else sampling.seed % 2**31,
            "stop": list(sampling.stop) or None,
        }
        return {name: value for name, value in given.items() if value is not None}


class Dialect(ABC):
    """One for each engine that is running."""

    cache_per_slot: ClassVar[bool] = True  # so one conversation's prompt displaces another's
    salts_cache: ClassVar[bool] = False
    warms_open_ended: ClassVar[bool] = False
    step_chars: ClassVar[int] = 4  # the least new text for a warm-up at a word's end; 0: any key
    cache_advice: ClassVar[str]

    def __init__(self, http: Http, settings: Settings) -> None:
        self.http = http
        self.extras = settings.backend_options
        self.echoes_prefix = False
        self.speculates = settings.mode != "off"
        self.is_service = settings.backend == "openai"  # it may bill, and its slots are unknown

    @abstractmethod
    async def inspect(self, model: str | None) -> EngineInfo: ...

    @abstractmethod
    def stream(self, call: Call) -> AsyncGenerator[Event]:
        """Ends with a Finish, unless the engine breaks off. Closing it hangs up."""

    @abstractmethod
    def relay(self, call: Call) -> AsyncGenerator[Event]:
        """As `stream`, for a request with an `original`."""

    @abstractmethod
    async def models(self) -> Relayed: ...

    async def abort(self, call: Call) -> None:
        """For an engine that has a quicker way than noticing the hang-up."""

    async def complete(self, call: Call, emit: Emit = lambda _: None) -> Finish:
        """Raises only EngineError. Cancelling it aborts the request."""
        echo = len(_defused(call.prefix)) if self.echoes_prefix else 0
        ask, finish = self.relay if call.request.original else self.stream, None
        try:
            async with aclosing(ask(call)) as events:
                async for event in events:
                    if isinstance(event, Finish):
                        finish = event
                    elif isinstance(event, Text | Reasoning):
                        if text := well_formed(event.text[echo:]):
                            emit(type(event)(text))
                        echo = max(0, echo - len(event.text))
                    else:
                        emit(event)
        except (AttributeError, LookupError, TypeError):
            raise EngineError("sent an answer of an unknown shape") from None
        except asyncio.CancelledError:
            with suppress(EngineError, TimeoutError):
                await asyncio.wait_for(self.abort(call), 1)
            raise
        if not finish:
            raise EngineError("ended its answer early")
        return finish


def _defused(text: str) -> str:
    """Engines parse control tokens anywhere. A zero-width space keeps typed ones as text."""
    return _CONTROL_TOKEN.sub("\\g<0>\u200b", text)


def _as_dict(message: Message) -> dict[str, Any]:
    fields: dict[str, Any] = {"role": message.role, "content": _defused(message.text)}
    if any(isinstance(part, Image) for part in message.parts):
        fields["content"] = [
            {"type": "image_url", "image_url": {"url": part.url}}
            if isinstance(part, Image)
            else {"type": "text", "text": _defused(part.text)}
            for part in message.parts
            if isinstance(part, Text | Image)
        ]
    for part in message.parts:
        if isinstance(part, ToolCall):
            function = {"name": part.name, "arguments": _defused(part.arguments)}
            call = {"id": part.id, "type": "function", "function": function}
            fields.setdefault("tool_calls", []).append(call)
    return fields | ({"tool_call_id": message.tool_call_id} if message.tool_call_id else {})
