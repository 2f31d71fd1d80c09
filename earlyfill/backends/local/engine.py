"""The engine's thread: take commands, plan a pass, run it, apply the result."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from ...errors import EarlyfillError
from ...protocol import Status
from ..interface import Outcome
from .jobs import Generation, Job
from .runner import Chunk, Logits, Runner
from .scheduler import PassSizes, Share, plan_pass
from .sequence import Sequence, Submission

log = logging.getLogger(__name__)


class Engine:
    """`open`, `call` and `shut_down` are for any thread; the rest goes through `call`."""

    def __init__(
        self,
        runner: Runner[Any],
        opening: list[int],
        sizes: PassSizes,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.clock = clock
        self._runner = runner
        self._sizes = sizes
        self._waiting: dict[Sequence, None] = {}  # a set, in the order last served
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="earlyfill-engine", daemon=True)
        # The system prompt is computed once, and is all that conversations share.
        self._opening, self._opening_cache = opening, runner.new_cache()
        for start in range(0, len(opening), sizes.reply):
            runner.run([Chunk(self._opening_cache, start, opening[start : start + sizes.reply])])

    def start(self) -> None:
        self._thread.start()

    def shut_down(self) -> None:
        self._commands.put(None)
        self._thread.join()
        self._runner.close()

    def open(self, report: Callable[[Status], None]) -> Sequence:
        return Sequence(None, list(self._opening), report)

    def call(self, command: Callable[..., None], *args: Any) -> None:
        """Run a command on the engine's thread, before the next pass."""
        self._commands.put(lambda: command(*args))

    def speculate(self, sequence: Sequence, job: Job) -> None:
        sequence.assign(job)
        self._enqueue(sequence)
        sequence.report(sequence.status())

    def submit(self, sequence: Sequence, submission: Submission) -> None:
        sequence.submit(submission)
        self._enqueue(sequence)

    def cancel(self, sequence: Sequence, submission: Submission) -> None:
        if sequence.submission is submission:
            submission.generation.end("cancelled")
            self._finish(sequence, Outcome("cancelled", submission.stats()))

    def forget_unsent(self, sequence: Sequence) -> None:
        if not sequence.submission:
            self._retire(sequence)
            sequence.roll_back(sequence.sent)
            if sequence.cache is not None:
                self._runner.truncate(sequence.cache, sequence.sent)

    def reset(self, sequence: Sequence) -> None:
        """Back to the system prompt, holding no memory."""
        self._retire(sequence)
        sequence.cache, sequence.cached = None, list(self._opening)
        sequence.sent = len(sequence.cached)

    def step(self) -> bool:
        """Run one pass, if anyone needs it."""
        shares = plan_pass(self._waiting, self._sizes)
        try:
            if shares:
                self._compute(shares)
        except Exception:
            log.exception("A forward pass failed")
            for sequence, _ in shares:  # its caches may be half written
                error = EarlyfillError("backend_error", "The model failed. Send the message again.")
                self._finish(sequence, error)
                self.reset(sequence)
        return bool(shares)

    def _run(self) -> None:
        while command := self._next_command():
            try:
                command()
            except Exception:
                log.exception("A command to the engine failed")

    def _next_command(self) -> Callable[[], None] | None:
        while self._commands.empty() and self.step():
            pass
        return self._commands.get()

    def _compute(self, shares: list[Share]) -> None:
        started = self.clock()
        results = self._runner.run([self._chunk(share) for share in shares])
        for (sequence, tokens), logits in zip(shares, results, strict=True):
            sequence.extend(tokens)
            self._enqueue(sequence)
            if sequence.submission:
                self._advance(sequence, sequence.submission, logits, started)
            else:
                sequence.report(sequence.status())

    def _chunk(self, share: Share) -> Chunk[Any]:
        sequence, tokens = share
        if sequence.cache is None:  # only now, so that an idle conversation costs no memory
            sequence.cache = self._runner.fork(self._opening_cache)
        picks = isinstance(sequence.job, Generation) and tokens == sequence.missing
        return Chunk(sequence.cache, len(sequence.cached), tokens, [len(tokens) - 1] * picks)

    def _advance(
        self, sequence: Sequence, submission: Submission, logits: Logits, started: float
    ) -> None:
        if submission.started is None:
            submission.started = started
        if len(logits):
            if submission.prefilled is None:
                submission.prefilled = self.clock()
            submission.generation.advance(logits[0])
            self._enqueue(sequence)
        if reason := submission.generation.reason:
            self._finish(sequence, Outcome(reason, submission.stats()))

    def _enqueue(self, sequence: Sequence) -> None:
        self._waiting.pop(sequence, None)
        if sequence.missing:
            self._waiting[sequence] = None

    def _finish(self, sequence: Sequence, result: Outcome | EarlyfillError) -> None:
        if sequence.submission:
            sequence.submission.finish(result)
        self._retire(sequence)

    def _retire(self, sequence: Sequence) -> None:
        self._waiting.pop(sequence, None)
        sequence.job = sequence.submission = None
