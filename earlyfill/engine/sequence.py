"""A sequence is the engine's view of a conversation: what is cached and wanted, and its cost."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..core import Progress
from ..text import shared_length
from .jobs import Generation, Job
from .requests import EngineRequest, Submission

_MEMORY_SECONDS = 3.0


class Meter:
    """A meter gives the share of recent time that went on something. Any thread may read it."""

    def __init__(self) -> None:
        self._last = 0.0, 0.0  # a time, and the share then

    def read(self, now: float) -> float:
        then, share = self._last
        return share * math.exp(min(0, then - now) / _MEMORY_SECONDS)

    def add(self, now: float, seconds: float, count: int = 1) -> None:
        """Record time spent. With `count` things at once, the share is their average number."""
        self._last = now, self.read(now) - count * math.expm1(-seconds / _MEMORY_SECONDS)


class Snapshot(NamedTuple):
    """A snapshot holds a cache, of which only the positions of `tokens` may be used."""

    tokens: list[int]
    cache: Any


@dataclass(eq=False)
class Sequence:
    """The engine's thread owns a sequence. During a request, `cached` is a prefix of its tokens."""

    cached: list[int]
    report: Callable[[Progress, list[int]], None]  # with the prompt's tokens that are cached
    tenant: Meter
    user: Meter
    cache: Any = None  # None while it holds no more than the system prompt
    request: EngineRequest | None = None
    drafts: tuple[Generation, ...] = ()  # sources of guesses, the newest first
    drafting_passes: int = 0  # ever; the event loop reads this and `speculated`
    shared: int = field(init=False)  # how much of `cached` is the system prompt's own cache
    sent: int = field(init=False)  # how much of it is there without speculation
    draft_start: int = 0  # where the last draft's reply begins in it, if it is there
    typing: bool = False  # whether its last request was for unsent text
    touched: float = 0
    speculated: int = 0  # tokens computed, and rolled back, since the last submit
    rolled_back: int = 0
    branches: list["Sequence"] = field(default_factory=list)  # for other endings of its message
    parent: "Sequence | None" = None  # if it is such a branch, whose costs are the parent's

    def __post_init__(self) -> None:
        self.shared = self.sent = len(self.cached)

    @property
    def missing(self) -> list[int]:
        return self.request.job.tokens[len(self.cached) :] if self.request else []

    @property
    def is_replying(self) -> bool:
        return isinstance(self.request, Submission)

    @property
    def holds_draft(self) -> bool:
        return 0 < self.draft_start < len(self.cached)

    @property
    def root(self) -> "Sequence":
        return self.parent or self

    def branch(self, length: int, cache: Any) -> "Sequence":
        """Add a branch that keeps the first `length` positions of `cache`, which must be a fork."""
        cached = self.cached[:length]
        self.branches.append(Sequence(cached, lambda *_: None, self.tenant, self.user, cache))
        self.branches[-1].parent, self.branches[-1].drafts = self, self.drafts
        return self.branches[-1]

    def take_best_branch(self, wanted: list[int]) -> None:
        """Swap caches with the branch that has the most of these tokens, if any has more."""
        best = max([self, *self.branches], key=lambda each: shared_length(each.cached, wanted))
        if best is not self and best.cache is not None:
            self.roll_back(shared_length(self.cached, best.cached))
            self.shared = min(self.shared, best.shared)
            self.cache, best.cache, self.cached = best.cache, self.cache, list(best.cached)

    def assign(self, request: EngineRequest) -> None:
        self.request, self.typing = request, not isinstance(request, Submission)
        self.keep_common_prefix(request.job)
        job = request.job
        self.draft_start = job.prompt_length if self.typing and isinstance(job, Generation) else 0
        if isinstance(request, Submission):
            self._close_accounts(request)

    def restart(self, system_prefix: list[int]) -> None:
        """Roll back to the system prompt. A queued reply stays, and loses only its head start."""
        self.cache, self.cached, self.draft_start = None, list(system_prefix), 0
        self.shared = self.sent = len(system_prefix)
        if isinstance(self.request, Submission):
            self.keep_common_prefix(self.request.job)
            self.request.reused_tokens = min(self.request.reused_tokens, len(self.cached))

    def restore(self, snapshot: Snapshot) -> None:
        self.cached, self.cache = snapshot
        self.shared, self.sent = 0, len(self.cached)

    def roll_back(self, length: int) -> None:
        self.rolled_back += len(self.cached) - length
        del self.cached[length:]
        self.shared, self.sent = min(self.shared, length), min(self.sent, length)

    def extend(self, kept: list[int], computed: int) -> None:
        self.cached += kept
        if self.is_replying:
            self.sent = len(self.cached)
        else:
            self.root.speculated += computed

    def report_progress(self) -> None:
        job = self.request.job if self.request else None
        prefilled, drafted = len(self.cached), 0
        if isinstance(job, Generation):
            prefilled, drafted = min(prefilled, job.prompt_length), job.output_length
        progress = Progress(
            prefilled_tokens=max(0, prefilled - self.sent),
            rolled_back_tokens=self.rolled_back,
            drafted_tokens=drafted,
        )
        self.report(progress, self.cached[:prefilled])

    def keep_common_prefix(self, job: Job) -> None:
        """Roll back to the prefix that the cache shares with the job. This handles every edit."""
        keep = shared_length(self.cached, job.tokens)
        if job.needs_logits:
            keep = min(keep, len(job.tokens) - 1)  # the cache holds no logits, so redo one token
        self.roll_back(keep)

    def _close_accounts(self, submission: Submission) -> None:
        job = submission.job
        # A finished draft needs no pass, even if later keys have rolled it out of the cache.
        ready = len(job.tokens if job.reason else self.cached)
        submission.reused_tokens = min(ready, job.prompt_length)
        submission.speculative_tokens = self.speculated
        submission.wasted_tokens = self.speculated - (len(self.cached) - self.sent)
        if job.output_length:
            submission.adopted_tokens, job.guessed_from_drafts = job.output_length, 0
            submission.started = submission.prefilled = submission.submitted
        self.sent = len(self.cached)
        self.speculated = self.rolled_back = 0
