"""A request says why a job runs and who is told when it ends. Times are on the engine's clock."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal, TypeAlias

from ..core import Adoption, Finish, Usage
from ..errors import EarlyfillError
from .jobs import Generation, Job

Kind: TypeAlias = Literal["reply", "typing", "draft"]
Result: TypeAlias = Finish | EarlyfillError | None


@dataclass(eq=False)
class SpeculativeRequest:
    """This asks for speculation. A draft runs until it has `chars` characters or no passes left."""

    job: Job
    finish: Callable[[Result], None] = lambda _: None
    chars: int = 0
    passes: int = 0

    @property
    def kind(self) -> Kind:
        """Return the kind of work. Until its first token, a draft only prefills what was typed."""
        return "draft" if isinstance(self.job, Generation) and self.job.output_length else "typing"

    @property
    def complete(self) -> bool:
        job = self.job
        if isinstance(job, Generation):
            return bool(job.reason) or job.written_chars >= self.chars or self.passes <= 0
        return job.logits is not None


@dataclass(eq=False)
class Submission:
    """A submission is a request for a reply that a user is waiting for."""

    kind: ClassVar[Kind] = "reply"
    job: Generation
    finish: Callable[[Result], None]
    submitted: float
    started: float | None = None
    prefilled: float | None = None
    reused_tokens: int = 0
    adopted_tokens: int = 0
    speculative_tokens: int = 0
    wasted_tokens: int = 0

    @property
    def complete(self) -> bool:
        return self.job.reason is not None

    def outcome(self) -> Finish | None:
        if not self.job.reason:
            return None
        drafted = self.adopted_tokens + self.job.guessed_from_drafts
        adoption: Adoption = "whole" if self.adopted_tokens else "part" if drafted else "none"
        usage = Usage(
            prompt_tokens=self.job.prompt_length,
            reused_tokens=self.reused_tokens,
            drafted_tokens=drafted,
            adoption=adoption,
            output_tokens=self.job.output_length,
            speculative_tokens=self.speculative_tokens,
            wasted_tokens=self.wasted_tokens,
            queue_ms=_milliseconds(self.submitted, self.started),
            prefill_ms=_milliseconds(self.started, self.prefilled),
        )
        return Finish(self.job.reason, usage)


def _milliseconds(start: float | None, end: float | None) -> float | None:
    return None if start is None or end is None else round((end - start) * 1000, 2)


EngineRequest: TypeAlias = SpeculativeRequest | Submission
