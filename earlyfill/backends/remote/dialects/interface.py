"""What differs between engines: how to ask, and what each can do."""

import re
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple
from uuid import uuid4

from ....core.request import Chat
from ....settings import Settings
from ...interface import Sampling
from ..http import EngineError, Http

# The shapes of ChatML, Llama, DeepSeek, Mistral and Gemma.
_CONTROL_TOKEN = re.compile(
    r"(<)(?=[|｜][^<>\s]+>|[^<>\s]+[|｜]>|/?s>|(?:bos|eos|pad|unk|(?:start|end)_of_\w+)>|</?SYS>>)"
    r"|(\[)(?=/?(?:INST|SYSTEM_PROMPT|AVAILABLE_TOOLS|TOOL_CALLS|TOOL_RESULTS)\])"
)


class EngineInfo(NamedTuple):
    models: list[str]
    slots: int | None = None
    context_tokens: int | None = None
    block_tokens: int = 1  # its cache is reused in whole blocks


@dataclass(frozen=True)
class Call:
    model: str
    chat: Chat
    sampling: Sampling
    speculative: bool = False
    open_ended: bool = False  # a warm-up that may leave out the tokens that close the turn
    slot: int | None = None
    salt: str = "earlyfill"
    headers: Mapping[str, str] = field(default_factory=dict)
    id: str = field(default_factory=lambda: uuid4().hex)

    @property
    def messages(self) -> list[dict[str, str]]:
        """Engines parse control tokens anywhere. A zero-width space keeps typed ones as text."""
        begun = [("assistant", self.sampling.prefix)] if self.sampling.prefix else []
        return [
            {"role": role, "content": _CONTROL_TOKEN.sub("\\g<0>\u200b", content)}
            for role, content in (*self.chat, *begun)
        ]

    @property
    def options(self) -> dict[str, Any]:
        sampling = self.sampling
        given = {
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "seed": sampling.seed % 2**31,
            "stop": list(sampling.stop) or None,
        }
        return {name: value for name, value in given.items() if value is not None}


class Piece(NamedTuple):
    text: str
    is_reasoning: bool = False


class End(NamedTuple):
    """The engine's own report."""

    reason: Literal["stop", "length"]
    prompt_tokens: int | None = None
    reused_tokens: int | None = None
    output_tokens: int | None = None
    prefill_ms: float | None = None
    left_open: bool = False


class Dialect(ABC):
    """One for each engine that is running."""

    cache_per_slot: ClassVar[bool] = True  # so one conversation's prompt displaces another's
    salts_cache: ClassVar[bool] = False
    step_chars: ClassVar[int] = 4  # the least new text for a warm-up at a word's end; 0: any key
    cache_advice: ClassVar[str]

    def __init__(self, http: Http, settings: Settings) -> None:
        self.http = http
        self.extras = settings.backend_options
        self.echoes_prefix = False

    @abstractmethod
    async def inspect(self, model: str | None) -> EngineInfo: ...

    @abstractmethod
    def stream(self, call: Call) -> AsyncGenerator[Piece | End]:
        """Closing it aborts the request."""

    async def abort(self, call: Call) -> None:  # noqa: B027
        """For an engine that has a quicker way than noticing the hang-up."""


def unfinished() -> EngineError:
    return EngineError("ended its answer early")
