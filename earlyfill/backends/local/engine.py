"""The engine's thread: take commands, plan a pass, run it, apply the result."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, get_args

from ...errors import EarlyfillError
from ...metrics import Metrics
from .jobs import Generation, Probe
from .memory import CacheMemory
from .meter import Meter
from .requests import Errand, Kind, Request, Submission
from .runner import Chunk, Logits, PassInterruptedError, Runner
from .scheduler import PassSizes, Share, plan_pass
from .sequence import Progress, Sequence, Snapshot

log = logging.getLogger(__name__)


class Engine:
    """`open`, `make_way` and `shut_down` are for any thread; the rest goes through `call`."""

    def __init__(
        self,
        runner: Runner[Any],
        opening: list[int],
        sizes: PassSizes,
        memory_bytes: int,
        metrics: Metrics,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.clock = clock
        self.busy, self.replies = Meter(), Meter()
        self.memory = CacheMemory(runner, opening, memory_bytes, metrics, self._shed)
        self._runner = runner
        self._sizes = sizes
        self._metrics = metrics
        self._waiting: dict[Sequence, None] = {}  # a set, in the order last served
        self._in_flight: list[Share] = []
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="earlyfill-engine", daemon=True)
        # The system prompt is computed once, and is all that conversations share.
        self._opening, self._opening_cache = opening, runner.new_cache()
        for start in range(0, len(opening), sizes.reply):
            runner.run([Chunk(self._opening_cache, start, opening[start : start + sizes.reply])])

        metrics.cache_limit.set(memory_bytes)
        metrics.cache_bytes.set_function(lambda: self.memory.used)
        metrics.load.set_function(lambda: self.busy.read(clock()))
        for kind in get_args(Kind):
            metrics.queue_depth.labels(kind).set_function(partial(self._depth, kind))

    def start(self) -> None:
        self._thread.start()

    def shut_down(self) -> None:
        self._commands.put(None)
        self._thread.join()
        self._runner.close()

    def open(self, report: Callable[[Progress], None], tenant: Meter, user: Meter) -> Sequence:
        return Sequence(list(self._opening), report, tenant, user)

    def call(self, command: Callable[..., None], *args: Any) -> None:
        """Run a command on the engine's thread, before the next pass."""
        self._commands.put(lambda: command(*args))

    def make_way(self, sequence: Sequence) -> None:
        """Break off the pass in flight, if it is only other conversations' speculation."""
        shares = self._in_flight
        if shares and all(
            each.kind != "reply" and each.sequence is not sequence for each in shares
        ):
            self._runner.interrupt()

    def begin(
        self, sequence: Sequence, request: Request, drafts: tuple[Generation, ...] = ()
    ) -> None:
        """Replace whatever the sequence was doing."""
        if isinstance(request, Errand) and request.complete:
            request.finish(None)  # a draft that is long enough already: leave the cache alone
            return
        sequence.drafts = drafts
        sequence.assign(request)
        self.memory.unreserve(sequence)
        if isinstance(request, Submission):
            self._metrics.count_speculation(request.speculative_tokens, request.wasted_tokens)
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
            sequence.typing = False
            self.memory.settle(sequence)

    def close(self, sequence: Sequence) -> None:
        self._metrics.count_speculation(sequence.speculated, wasted=sequence.speculated)
        self._retire(sequence)
        self.memory.release(sequence)

    def snapshot(self, sequence: Sequence, receive: Callable[[Snapshot], None]) -> None:
        """Hand over the cache of what was submitted, in a form that later passes don't change."""
        if sequence.cache is not None:
            receive(Snapshot(sequence.cached[: sequence.sent], self._runner.fork(sequence.cache)))

    def restore(self, sequence: Sequence, snapshot: Snapshot, kind: Kind) -> None:
        if sequence.cache is None and not sequence.request:
            size = self._runner.size(len(snapshot.tokens), 0)
            if self.memory.grow(sequence, size, kind, (), self.clock()):
                sequence.restore(snapshot)

    def step(self) -> bool:
        """Run one pass, if anyone needs it."""
        started = self.clock()
        shares = plan_pass(self.memory.admit(self._waiting), self._sizes, started)
        self._in_flight = self._with_memory(shares, started)
        try:
            if self._in_flight:
                self._compute(self._in_flight, started)
        except PassInterruptedError:
            self._metrics.shed.labels("submit").inc()
            for share in self._in_flight:
                self.memory.settle(share.sequence)
        except Exception:
            log.exception("A forward pass failed")
            for share in self._in_flight:  # each cache may be half written
                self._fail(share.sequence)
        self._in_flight = []
        return bool(shares)

    def _run(self) -> None:
        while True:
            try:
                while self._commands.empty() and self.step():
                    pass
                if not self._obey(self._commands.get()):
                    return
            except Exception:  # whoever waits must hear of it, and the thread must live
                log.exception("The engine failed")
                for sequence in list(self._waiting):
                    self._fail(sequence)

    def _obey(self, command: Callable[[], None] | None) -> bool:
        """A function of its own, so that an idle engine holds no reference to the last text."""
        if command:
            command()
        return command is not None

    def _with_memory(self, shares: list[Share], now: float) -> list[Share]:
        granted: dict[Sequence, Share] = {}
        for share in shares:
            sequence = share.sequence
            if sequence.request is not share.request:
                continue  # evicted, for a share before it
            size = self._runner.size(len(sequence.cached) + share.rows, sequence.shared)
            if self.memory.grow(sequence, size, share.kind, granted, now):
                granted[sequence] = share
            else:
                self._shed(sequence)
        return list(granted.values())

    def _compute(self, shares: list[Share], started: float) -> None:
        results = self._runner.run([self._chunk(share) for share in shares])
        ended, rows = self.clock(), sum(share.rows for share in shares)
        self.busy.add(ended, ended - started)
        self.replies.add(ended, ended - started, self._depth("reply"))
        for share, logits in zip(shares, results, strict=True):
            for meter in (share.sequence.tenant, share.sequence.user):
                meter.add(ended, (ended - started) * share.rows / rows)
            self._metrics.computed.labels(share.kind).inc(share.rows)
            try:
                self._apply(share, logits, started)
            except FloatingPointError:  # one conversation's fault, which spares the others
                log.exception("A reply's logits can't be sampled")
                self._fail(share.sequence)
            else:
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
        sequence.extend(share.tokens + guessed[:held], computed=share.rows)

    def _review(self, sequence: Sequence, request: Request) -> None:
        """Finish a request that is complete; else send it to the back of the line."""
        sequence.touched = self.clock()
        self.memory.settle(sequence)
        is_over = request.complete or not sequence.missing
        # Sending a status takes a core from the engine, so beside a reply only the last is sent.
        beside_reply = any(share.kind == "reply" for share in self._in_flight)
        if isinstance(request, Errand) and (is_over or not beside_reply):
            sequence.report(sequence.progress())
        self._waiting.pop(sequence, None)
        if is_over:
            self._finish(sequence)
        else:
            self._waiting[sequence] = None

    def _finish(self, sequence: Sequence, error: EarlyfillError | None = None) -> None:
        if request := sequence.request:
            request.finish(
                error or (request.outcome() if isinstance(request, Submission) else None)
            )
        self._retire(sequence)

    def _fail(self, sequence: Sequence) -> None:
        error = EarlyfillError("backend_error", "The model failed. Send the message again.")
        self._finish(sequence, error)
        self.memory.release(sequence)

    def _shed(self, sequence: Sequence) -> None:
        self._metrics.shed.labels("memory").inc()
        self._finish(sequence, EarlyfillError("overloaded", "The cache is full. Try again soon."))

    def _retire(self, sequence: Sequence) -> None:
        self._waiting.pop(sequence, None)
        self.memory.unreserve(sequence)
        sequence.request, sequence.drafts = None, ()

    def _depth(self, kind: Kind) -> int:
        requests = [sequence.request for sequence in list(self._waiting)]
        return sum(request.kind == kind for request in requests if request)
