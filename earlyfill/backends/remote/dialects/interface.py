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
    Relayed,
    Request,
    Sampling,
    Text,
    ToolCall,
)
from ....settings import Settings
from ..errors import EngineError
from ..http import Http
from ..reader import ReplyReader

# The shapes of ChatML, Llama, DeepSeek, Mistral and Gemma.
_CONTROL_TOKEN = re.compile(
    r"(<)(?=[|｜][^<>\s]+>|[^<>\s]+[|｜]>|/?s>|(?:bos|eos|pad|unk|(?:start|end)_of_\w+)>|</?SYS>>)"
    r"|(\[)(?=/?(?:INST|SYSTEM_PROMPT|AVAILABLE_TOOLS|TOOL_CALLS|TOOL_RESULTS)\])"
)
_UNNEEDED_FIELDS = frozenset({"max_tokens", "priority", "stream_options"})
_IN_PLACE_OF_NOTHING = {"user": ".", "assistant": "…"}  # many engines refuse an empty message

Emit: TypeAlias = Callable[[Piece], None]


class EngineInfo(NamedTuple):
    models: list[str]
    slots: int | None = None
    context_tokens: int | None = None
    block_tokens: int = 1  # its cache is reused in whole blocks

    def chosen(self, given: str | None) -> str:
        """The model that was named, or else the only one."""
        return given or (self.models[0] if len(self.models) == 1 else "")


def warm_up_for(request: Request) -> Request:
    """The least that makes an engine cache the prompt."""
    return replace(request, sampling=Sampling(max_tokens=1), reply_prefix="")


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
    left_out: frozenset[str] = frozenset()  # fields of ours that the engine refuses
    fills_context: bool = False  # it has no room for `max_tokens`, so that isn't sent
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
        """The sampling that was asked for, but for the length and the stop strings."""
        sampling = self.request.sampling
        given = {
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "seed": None if sampling.seed is None else sampling.seed % 2**31,
        }
        return {name: value for name, value in given.items() if value is not None}


class Dialect(ABC):
    """One for each engine that is running."""

    cache_per_slot: ClassVar[bool] = True  # so one conversation's prompt displaces another's
    salts_cache: ClassVar[bool] = False
    warms_open_ended: ClassVar[bool] = False
    may_end_early: ClassVar[bool] = False  # a stream that just stops is a reply that was cut short
    shifts_context: ClassVar[bool] = False  # it forgets the prompt to go on past a full context
    step_chars: ClassVar[int] = 4  # the least new text for a warm-up at a word's end; 0: any key
    cache_advice: ClassVar[str]

    def __init__(self, http: Http, settings: Settings) -> None:
        self.http = http
        self.extras = settings.backend_options
        self.echoes_prefix = self.opens_reasoning = False  # as probes have found
        self.names_slots = True
        self.refused_fields: frozenset[str] = frozenset()
        self.speculates, self.relays = settings.mode != "off", settings.api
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

    async def render(self, call: Call) -> str:
        """The prompt as the engine's template writes it, or "" if it has no way to say."""
        return ""

    async def prepare(self, call: Call) -> None:
        """What must come before a request, and may take longer than the timeout."""

    async def abort(self, call: Call) -> None:
        """For an engine that has a quicker way than noticing the hang-up."""

    def is_limited(self, call: Call) -> bool:
        """Whether the engine is told the request's `max_tokens`."""
        return "max_tokens" not in self.http.removed

    async def complete(self, call: Call, emit: Emit = lambda _: None) -> Finish:
        """Raises only EngineError. Cancelling it aborts the request."""
        call = replace(call, left_out=self.refused_fields)
        while True:
            echo = _defused(call.prefix) if self.echoes_prefix else ""
            limit = None if self.is_limited(call) else call.request.sampling.max_tokens
            reader = ReplyReader(call.request, emit, echo, self.opens_reasoning, limit)
            try:
                finish = await self._read(call, reader)
            except EngineError as error:
                if reader.pieces or not (simpler := _simplified(call, error)):
                    raise
                call = simpler
            else:
                self.refused_fields |= call.left_out  # only now is it certain that they were
                return finish

    async def _read(self, call: Call, reader: ReplyReader) -> Finish:
        is_relayed, loop, finish = call.request.original, asyncio.get_running_loop(), None
        ask = self.relay if is_relayed else self.stream
        seconds = self.http.relay_seconds if is_relayed else self.http.seconds
        try:
            await self.prepare(call)
            with self.http.failures():
                async with asyncio.timeout(seconds) as silence, aclosing(ask(call)) as events:
                    async for event in events:
                        if not isinstance(event, Relayed) or b"{" in event.data:  # not a comment
                            silence.reschedule(loop.time() + seconds)
                        if isinstance(event, Finish):
                            finish = event
                        else:
                            reader.push(event)
                        if reader.ending:
                            break
        except (AttributeError, LookupError, TypeError):
            raise EngineError("sent an answer of an unknown shape") from None
        except asyncio.CancelledError:
            with suppress(EngineError, TimeoutError):
                await asyncio.wait_for(self.abort(call), 1)
            raise
        if not (finish := reader.finish(finish, self.may_end_early)):
            raise EngineError("ended its answer early")
        return finish


def _simplified(call: Call, error: EngineError) -> Call | None:
    """The call without what was refused, if the reply can do without that."""
    if call.request.original and not call.speculative:
        return None
    if error.kind == "too_long":
        # If it was the sum, the context ends the reply sooner than the limit would have.
        may_fit = (call.request.sampling.max_tokens or 0) > 1 and not call.fills_context
        return replace(call, fills_context=True) if may_fit else None
    is_the_value = re.search(r"at least|minimum|higher|greater|between|>=", error.detail)
    unneeded = _UNNEEDED_FIELDS.intersection(error.fields) - call.left_out
    return (
        replace(call, left_out=call.left_out | unneeded) if unneeded and not is_the_value else None
    )


def _defused(text: str) -> str:
    """Engines parse control tokens anywhere. A zero-width space keeps typed ones as text."""
    return _CONTROL_TOKEN.sub("\\g<0>\u200b", text)


def _as_dict(message: Message) -> dict[str, Any]:
    fields: dict[str, Any] = {"role": message.role, "content": _defused(message.text)}
    if all(isinstance(part, Text) for part in message.parts) and not message.text.strip():
        fields["content"] = _IN_PLACE_OF_NOTHING.get(message.role, message.text)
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
