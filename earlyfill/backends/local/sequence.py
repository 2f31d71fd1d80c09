"""One conversation as the engine sees it: what is cached, what is wanted, and what that cost."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...prompt.template import common_prefix
from ...protocol import Status
from .jobs import Generation, Prefill
from .requests import Request, Submission


class Progress(NamedTuple):
    status: Status
    cached: list[int]


@dataclass(eq=False)
class Sequence:
    """Belongs to the engine's thread. During a request, `cached` is a prefix of its tokens."""

    cache: Any
    cached: list[int]
    report: Callable[[Progress], None]
    request: Request | None = None
    drafts: tuple[Generation, ...] = ()  # sources of guesses, the newest first
    drafting_passes: int = 0  # ever; the event loop reads this
    sent: int = field(init=False)  # how much of `cached` is there without speculation
    speculated: int = 0  # tokens computed, and rolled back, since the last submit
    rolled_back: int = 0

    def __post_init__(self) -> None:
        self.sent = len(self.cached)

    @property
    def missing(self) -> list[int]:
        return self.request.job.tokens[len(self.cached) :] if self.request else []

    def assign(self, request: Request) -> None:
        """Keep what the cache and the job have in common. Every kind of edit is just this."""
        job = request.job
        keep = common_prefix(self.cached, job.tokens)
        if not isinstance(job, Prefill):
            keep = min(keep, len(job.tokens) - 1)  # the cache holds no logits, so redo one token
        self.roll_back(keep)
        self.request = request
        if isinstance(request, Submission):
            self._close_accounts(request)

    def roll_back(self, length: int) -> None:
        self.rolled_back += len(self.cached) - length
        del self.cached[length:]
        self.sent = min(self.sent, length)

    def extend(self, kept: list[int], computed: int) -> None:
        self.cached += kept
        if isinstance(self.request, Submission):
            self.sent = len(self.cached)
        else:
            self.speculated += computed

    def progress(self) -> Progress:
        job = self.request.job if self.request else None
        prefilled, drafted = len(self.cached), 0
        if isinstance(job, Generation):
            prefilled, drafted = min(prefilled, job.prompt_length), job.output_length
        status = Status(
            prefilled_tokens=max(0, prefilled - self.sent),
            rolled_back_tokens=self.rolled_back,
            drafted_tokens=drafted,
        )
        return Progress(status, self.cached[:prefilled])

    def _close_accounts(self, submission: Submission) -> None:
        job = submission.job
        submission.reused_tokens = min(len(self.cached), job.prompt_length)
        submission.speculative_tokens = self.speculated
        submission.wasted_tokens = self.speculated - (len(self.cached) - self.sent)
        if job.output_length:
            submission.adopted_tokens, job.guessed_from_drafts = job.output_length, 0
            submission.started = submission.prefilled = submission.submitted
        self.sent = len(self.cached)
        self.speculated = self.rolled_back = 0
