"""One conversation as the engine sees it: what is cached, what is wanted, and what that cost."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ...errors import EarlyfillError
from ...prompt.template import common_prefix
from ...protocol import Stats, Status
from ..interface import Outcome
from .jobs import Generation, Job


@dataclass
class Submission:
    """A user waiting for a reply. Times are in seconds, on the engine's clock."""

    generation: Generation
    submitted: float
    finish: Callable[[Outcome | EarlyfillError], None]
    started: float | None = None
    prefilled: float | None = None
    reused_tokens: int = 0
    speculative_tokens: int = 0
    wasted_tokens: int = 0

    def stats(self) -> Stats:
        return Stats(
            prompt_tokens=self.generation.prompt_length,
            reused_tokens=self.reused_tokens,
            drafted_tokens=0,
            output_tokens=self.generation.output_length,
            speculative_tokens=self.speculative_tokens,
            wasted_tokens=self.wasted_tokens,
            queue_ms=_milliseconds(self.submitted, self.started),
            prefill_ms=_milliseconds(self.started, self.prefilled),
        )


def _milliseconds(start: float | None, end: float | None) -> float | None:
    return None if start is None or end is None else round((end - start) * 1000, 2)


@dataclass(eq=False)
class Sequence:
    """Belongs to the engine's thread. While there is a job, `cached` is a prefix of its tokens."""

    cache: Any
    cached: list[int]
    report: Callable[[Status], None]
    job: Job | None = None
    submission: Submission | None = None
    sent: int = field(init=False)  # how much of `cached` is there without speculation
    speculated: int = 0  # tokens computed, and rolled back, since the last submit
    rolled_back: int = 0

    def __post_init__(self) -> None:
        self.sent = len(self.cached)

    @property
    def missing(self) -> list[int]:
        return self.job.tokens[len(self.cached) :] if self.job else []

    def assign(self, job: Job) -> None:
        """Keep what the cache and the job have in common. Every kind of edit is just this."""
        keep = common_prefix(self.cached, job.tokens)
        if isinstance(job, Generation):
            keep = min(keep, len(job.tokens) - 1)  # the cache holds no logits, so redo one token
        self.roll_back(keep)
        self.job = job

    def submit(self, submission: Submission) -> None:
        self.assign(submission.generation)
        self.submission = submission
        submission.reused_tokens = len(self.cached)
        submission.speculative_tokens = self.speculated
        submission.wasted_tokens = self.speculated - (len(self.cached) - self.sent)
        self.sent = len(self.cached)
        self.speculated = self.rolled_back = 0

    def roll_back(self, length: int) -> None:
        self.rolled_back += len(self.cached) - length
        del self.cached[length:]
        self.sent = min(self.sent, length)

    def extend(self, tokens: list[int]) -> None:
        self.cached += tokens
        if self.submission:
            self.sent = len(self.cached)
        else:
            self.speculated += len(tokens)

    def status(self) -> Status:
        prefilled = len(self.cached) - self.sent
        return Status(prefilled_tokens=prefilled, rolled_back_tokens=self.rolled_back)
