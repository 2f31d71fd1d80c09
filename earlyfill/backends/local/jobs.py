"""The kinds of work that the engine does. Each says which tokens it wants in the cache."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import TypeAlias

from ...prompt.detokenizer import Detokenizer
from ...protocol import Reason
from .runner import Logits
from .sampler import Sampler


@dataclass(eq=False)
class Prefill:
    """Unsent text: worth caching, with nothing to pick."""

    tokens: list[int]


@dataclass(eq=False)
class Generation:
    """A prompt, and the reply that grows on its end."""

    tokens: list[int]
    max_tokens: int
    end_tokens: Collection[int]
    sampler: Sampler
    detokenizer: Detokenizer
    write: Callable[[str], None]
    reason: Reason | None = None
    prompt_length: int = field(init=False)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def output_length(self) -> int:
        return len(self.tokens) - self.prompt_length

    def advance(self, logits: Logits) -> None:
        """Pick the next token, from the logits of the last."""
        token = self.sampler.pick(logits, self.output_length)
        self.tokens.append(token)
        if token in self.end_tokens:
            self.end("stop")
            return
        if text := self.detokenizer.push(token):
            self.write(text)
        if self.detokenizer.stopped or self.output_length == self.max_tokens:
            self.end("length")

    def end(self, reason: Reason) -> None:
        if text := self.detokenizer.flush():
            self.write(text)
        self.reason = "stop" if self.detokenizer.stopped else reason


Job: TypeAlias = Prefill | Generation
