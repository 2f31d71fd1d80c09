"""The engine's thread: take commands, plan a pass, run it, apply the result."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from ...errors import EarlyfillError
from .jobs import Generation, Probe
from .requests import Errand, Request, Submission
from .runner import Chunk, Logits, Runner
from .scheduler import PassSizes, Share, plan_pass
from .sequence import Progress, Sequence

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

    def open(self, report: Callable[[Progress], None]) -> Sequence:
        return Sequence(None, list(self._opening), report)

    def call(self, command: Callable[..., None], *args: Any) -> None:
        """Run a command on the engine's thread, before the next pass."""
        self._commands.put(lambda: command(*args))

    def begin(
        self, sequence: Sequence, request: Request, drafts: tuple[Generation, ...] = ()
    ) -> None:
        """Replace whatever the sequence was doing."""
        if isinstance(request, Errand) and request.complete:
            request.finish(None)  # a draft that is long enough already: leave the cache alone
            return
        sequence.drafts = drafts
        sequence.assign(request)
        self._review(sequence, request)

    def stop(self, sequence: Sequence, request: Request) -> None:
        """End a reply. A draft only pauses, and can be begun again."""
        if sequence.request is request:
            if isinstance(request, Submission):
                request.job.end("cancelled")
            self._finish(sequence)

    def forget_unsent(self, sequence: Sequence) -> None:
        sequence.drafts = ()
        if not isinstance(sequence.request, Submission):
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
            error = EarlyfillError("backend_error", "The model failed. Send the message again.")
            for sequence in (share.sequence for share in shares):  # each may be half written
                if sequence.request:
                    sequence.request.finish(error)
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
        for share, logits in zip(shares, results, strict=True):
            self._apply(share, logits, started)
            self._review(share.sequence, share.request)

    def _chunk(self, share: Share) -> Chunk[Any]:
        sequence, tokens = share.sequence, share.tokens + share.guess.tokens
        if sequence.cache is None:  # only now, so that an idle conversation costs no memory
            sequence.cache = self._runner.fork(self._opening_cache)
        logit_rows = range(len(share.tokens) - 1, len(tokens)) if share.needs_logits else ()
        return Chunk(sequence.cache, len(sequence.cached), tokens, logit_rows)

    def _apply(self, share: Share, logits: Logits, started: float) -> None:
        sequence, request, guessed = share.sequence, share.request, share.guess.tokens
        if isinstance(request, Submission):
            if request.started is None:
                request.started = started
            if share.needs_logits and request.prefilled is None:
                request.prefilled = self.clock()
        elif share.needs_logits:
            request.passes -= 1
            sequence.drafting_passes += 1
        held = 0
        if share.needs_logits and isinstance(request.job, Generation):
            held = request.job.advance(logits, share.guess)
        elif share.needs_logits and isinstance(request.job, Probe):
            request.job.logits = logits[0].copy()
        sequence.extend(share.tokens + guessed[:held], computed=len(share.tokens) + len(guessed))

    def _review(self, sequence: Sequence, request: Request) -> None:
        """Finish a request that is complete; else send it to the back of the line."""
        if isinstance(request, Errand):
            sequence.report(sequence.progress())
        self._waiting.pop(sequence, None)
        if request.complete or not sequence.missing:
            self._finish(sequence)
        else:
            self._waiting[sequence] = None

    def _finish(self, sequence: Sequence) -> None:
        if request := sequence.request:
            request.finish(request.outcome() if isinstance(request, Submission) else None)
        self._retire(sequence)

    def _retire(self, sequence: Sequence) -> None:
        self._waiting.pop(sequence, None)
        sequence.request, sequence.drafts = None, ()
