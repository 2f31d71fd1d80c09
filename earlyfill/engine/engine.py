"""The engine's thread takes commands, plans a pass, runs it and applies the result."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any, get_args

from ..core import Progress
from ..errors import EarlyfillError
from ..metrics import Metrics
from ..text import shared_length
from .jobs import Generation, Prefill
from .memory import CacheMemory
from .requests import EngineRequest, Kind, SpeculativeRequest, Submission
from .runners.interface import Chunk, Logits, PassInterruptedError, Runner
from .scheduler import BatchEntry, PassSizes, plan_pass
from .sequence import Meter, Sequence, Snapshot

log = logging.getLogger(__name__)

_BRANCH_TOKENS = 16  # at most, of its prompt: each branch would compute them for itself
_PASS_SMOOTHING = 0.1
# With more at once on average, the engine is free of replies for under 2% of the time.
_OVERLOAD_REPLIES = 4


class Engine:
    """Any thread may ask `is_...`, or call `open`, `preempt` or `shut_down`; else use `call`."""

    def __init__(
        self,
        runner: Runner[Any],
        system_prefix: list[int],
        sizes: PassSizes,
        memory_bytes: int,
        metrics: Metrics,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.clock = clock
        self.busy, self.replies = Meter(), Meter()
        self.pass_seconds = 0.0  # lately, for a few tokens
        self.memory = CacheMemory(
            runner, system_prefix, memory_bytes, metrics, self._drop_speculation
        )
        self._runner = runner
        self._sizes = sizes
        self._metrics = metrics
        self._waiting: dict[Sequence, None] = {}  # a set, in the order last served
        self._in_flight: list[BatchEntry] = []
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="earlyfill-engine", daemon=True)
        # The system prompt is computed once, and is all that conversations share.
        self._prefix_cache = runner.new_cache()
        for start in range(0, len(system_prefix), sizes.reply):
            runner.run(
                [Chunk(self._prefix_cache, start, system_prefix[start : start + sizes.reply])]
            )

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

    def open(
        self, report: Callable[[Progress, list[int]], None], tenant: Meter, user: Meter
    ) -> Sequence:
        return Sequence(list(self.memory.system_prefix), report, tenant, user)

    def call(self, command: Callable[..., None], *args: Any) -> None:
        """Run a command on the engine's thread, before the next pass."""
        self._commands.put(partial(self._obey, command, args))

    def is_overloaded(self, now: float) -> bool:
        return self.replies.read(now) > _OVERLOAD_REPLIES

    def is_replying_beside(self, sequence: Sequence) -> bool:
        """Tell whether the pass in flight has a reply, and none of this sequence's."""
        replying = [each.sequence for each in self._in_flight if each.kind == "reply"]
        return bool(replying) and sequence not in replying

    def preempt(self, sequence: Sequence) -> None:
        """Break off the pass in flight, if it is only other conversations' speculation."""
        entries = self._in_flight
        if entries and all(
            each.kind != "reply" and each.sequence.root is not sequence for each in entries
        ):
            self._runner.interrupt()

    def begin(
        self, sequence: Sequence, request: EngineRequest, drafts: tuple[Generation, ...] = ()
    ) -> None:
        """Start a request, in place of whatever the sequence was doing."""
        if isinstance(request, SpeculativeRequest) and request.complete:
            request.finish(None)  # a draft that is long enough already: leave the cache alone
            return
        sequence.take_best_branch(request.job.tokens)
        self._close_branches(sequence)
        if self._is_behind(sequence, request.job.tokens):
            self._retire(sequence)
            self.memory.release(sequence)
        if self._runner.has_checkpoints:  # before the accounts are closed
            sequence.keep_common_prefix(request.job)
            self._return_to_checkpoint(sequence)
        sequence.drafts = drafts
        sequence.assign(request)
        self.memory.unreserve(sequence)
        self._review(sequence, request)

    def begin_beside(self, sequence: Sequence, request: SpeculativeRequest) -> None:
        """Draft for another ending of the message, sharing the sequence's passes and prefix."""
        job = request.job
        assert isinstance(job, Generation)
        length = min(shared_length(sequence.cached, job.tokens), job.prompt_length - 1)
        is_far = sequence.cache is None or job.prompt_length - length > _BRANCH_TOKENS
        members = sequence, *sequence.branches
        is_running = any(each.request and each.request.job is job for each in members)
        if request.complete or is_far or is_running or sequence.is_replying:
            request.finish(None)
            return
        idle = (each for each in members if not each.request)
        paused = (each for each in idle if each.cached == job.tokens[:-1])
        member = next(paused, None) or sequence.branch(length, self._runner.fork(sequence.cache))
        size = self._runner.size(len(member.cached), member.shared)
        member.assign(request)
        if self.memory.grow(member, size, "draft", (), self.clock()):
            self._review(member, request)
        else:
            self._drop_speculation(member)
            self.memory.release(member)

    def replace_system_prefix(self, tokens: list[int], finish: Callable[[], object]) -> None:
        """Compute a new system prompt's cache at the priority of typing, so no reply waits."""
        sequence = self.open(lambda *_: None, Meter(), Meter())

        def replace() -> None:
            cache, is_whole = sequence.cache, sequence.cached == tokens
            self.close(sequence)
            if is_whole:
                self._prefix_cache = self._prefix_cache if cache is None else cache
                self.memory.replace_system_prefix(tokens, list(self._waiting))
            finish()

        self.begin(sequence, SpeculativeRequest(Prefill(tokens), lambda _: self.call(replace)))

    def stop(self, sequence: Sequence, request: EngineRequest) -> None:
        """End a reply. A draft only pauses, and can be begun again."""
        for member in [each for each in (sequence, *sequence.branches) if each.request is request]:
            if isinstance(request, Submission):
                request.job.end("cancelled")
            self._finish(member)

    def forget_unsent(self, sequence: Sequence) -> None:
        sequence.drafts = ()
        self._close_branches(sequence)
        if not sequence.is_replying:
            self._retire(sequence)
            sequence.roll_back(sequence.sent)
            sequence.typing, sequence.rolled_back = False, 0
            self.memory.trim(sequence)

    def close(self, sequence: Sequence) -> None:
        self._close_branches(sequence)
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
        if self._runner.has_checkpoints:
            for each in self._waiting:  # it may have been evicted since it began
                self._return_to_checkpoint(each)
        admitted = self.memory.admit(self._waiting)
        entries = plan_pass(admitted, self._sizes, started, self.is_overloaded(started))
        self._in_flight = self._with_memory(entries, started)
        try:
            if self._in_flight:
                self._compute(self._in_flight, started)
        except PassInterruptedError:
            self._metrics.dropped_speculation.labels("submit").inc()
            for entry in self._in_flight:
                self.memory.trim(entry.sequence)
        except Exception:
            log.exception("A forward pass failed")
            for entry in self._in_flight:  # each cache may be half written
                self._fail(entry.sequence)
        self._in_flight = []
        return bool(entries)

    def _run(self) -> None:
        while True:
            try:
                while self._commands.empty() and self.step():
                    pass
                if not self._execute(self._commands.get()):
                    return
            except Exception:  # whoever waits must hear of it, and the thread must live
                log.exception("The engine failed")
                for sequence in list(self._waiting):
                    self._fail(sequence)

    def _execute(self, command: Callable[[], None] | None) -> bool:
        """Run a command in its own frame, so that an idle engine doesn't hold the last text."""
        if command:
            command()
        return command is not None

    def _obey(self, command: Callable[..., None], args: tuple[Any, ...]) -> None:
        """Run a command. If it raises, fail only the sequence that it is about."""
        try:
            command(*args)
        except Exception:
            log.exception("A command to the engine failed")
            for each in args:
                if isinstance(each, Sequence):
                    self._fail(each)
                elif isinstance(each, Submission | SpeculativeRequest):
                    each.finish(_failure())  # it may not have been assigned yet

    def _close_branches(self, sequence: Sequence) -> None:
        while sequence.branches:
            self.close(sequence.branches.pop())

    def _return_to_checkpoint(self, sequence: Sequence) -> None:
        self.memory.trim(sequence)
        if sequence.cache is None and len(sequence.cached) < len(self.memory.system_prefix):
            sequence.roll_back(0)  # the system prompt's state is of use only as a whole

    def _is_behind(self, sequence: Sequence, wanted: list[int]) -> bool:
        """Tell whether the system prompt's cache, which may be newer, is the better start."""
        prefix = self.memory.system_prefix
        if sequence.cache is None:
            return sequence.cached != prefix[: len(sequence.cached)]
        return wanted[: len(prefix)] == prefix != sequence.cached[: len(prefix)]

    def _with_memory(self, entries: list[BatchEntry], now: float) -> list[BatchEntry]:
        granted: dict[Sequence, BatchEntry] = {}
        for entry in entries:
            sequence = entry.sequence
            if sequence.request is not entry.request:
                continue  # evicted, for an entry before it
            size = self._runner.size(len(sequence.cached) + entry.rows, sequence.shared)
            if self.memory.grow(sequence, size, entry.kind, granted, now):
                granted[sequence] = entry
            else:
                self._drop_speculation(sequence)
        # A branch goes with its parent, which a later entry may have evicted.
        return [each for each in granted.values() if each.sequence.request is each.request]

    def _compute(self, entries: list[BatchEntry], started: float) -> None:
        results = self._runner.run([self._chunk(entry) for entry in entries])
        ended, rows = self.clock(), sum(entry.rows for entry in entries)
        self.busy.add(ended, ended - started)
        if rows <= self._sizes.guessing:
            self.pass_seconds += (ended - started - self.pass_seconds) * _PASS_SMOOTHING
        asking = (each for each in entries if each.needs_logits and each.kind != "reply")
        for sequence in {each.sequence.root for each in asking}:
            sequence.drafting_passes += 1
        self.replies.add(ended, ended - started, self._depth("reply"))
        for entry, logits in zip(entries, results, strict=True):
            for meter in (entry.sequence.tenant, entry.sequence.user):
                meter.add(ended, (ended - started) * entry.rows / rows)
            self._metrics.computed.labels(entry.kind).inc(entry.rows)
            try:
                self._apply(entry, logits, started)
            except EarlyfillError as error:
                self._fail(entry.sequence, error)
            except Exception as error:  # its own options or logits, which must spare the others
                log.error("A reply can't be sampled: %s", type(error).__name__)  # it may be unsent
                self._fail(entry.sequence)
            else:
                self._review(entry.sequence, entry.request)

    def _chunk(self, entry: BatchEntry) -> Chunk[Any]:
        sequence, tokens = entry.sequence, entry.tokens + entry.guess.tokens
        if sequence.cache is None:  # only now, so that an idle conversation costs no memory
            sequence.cache = self._runner.fork(self._prefix_cache)
        logit_rows = range(len(entry.tokens) - 1, len(tokens)) if entry.needs_logits else ()
        return Chunk(sequence.cache, len(sequence.cached), tokens, logit_rows)

    def _apply(self, entry: BatchEntry, logits: Logits, started: float) -> None:
        sequence, request, guessed = entry.sequence, entry.request, entry.guess.tokens
        if isinstance(request, Submission):
            if request.started is None:
                request.started = started
            if entry.needs_logits and request.prefilled is None:
                request.prefilled = self.clock()
        elif entry.needs_logits:
            request.passes -= 1
        held = 0
        if entry.needs_logits and isinstance(request.job, Generation):
            held = request.job.advance(logits, entry.guess)
        elif entry.needs_logits and isinstance(request.job, Prefill):
            request.job.logits = logits[0].copy()
        sequence.extend(entry.tokens + guessed[:held], computed=entry.rows)

    def _review(self, sequence: Sequence, request: EngineRequest) -> None:
        """Finish a request that is complete; else send it to the back of the line."""
        sequence.touched = self.clock()
        self.memory.trim(sequence)
        is_over = request.complete or not sequence.missing
        # Sending a status takes a core from the engine, so beside a reply only the last is sent.
        beside_reply = any(entry.kind == "reply" for entry in self._in_flight)
        if isinstance(request, SpeculativeRequest) and (is_over or not beside_reply):
            sequence.report_progress()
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

    def _fail(self, sequence: Sequence, error: EarlyfillError | None = None) -> None:
        self._finish(sequence, error or _failure())
        self.memory.release(sequence)

    def _drop_speculation(self, sequence: Sequence) -> None:
        self._metrics.dropped_speculation.labels("memory").inc()
        self._finish(sequence, EarlyfillError("overloaded", "The cache is full. Try again soon."))

    def _retire(self, sequence: Sequence) -> None:
        self._waiting.pop(sequence, None)
        self.memory.unreserve(sequence)
        sequence.request, sequence.drafts = None, ()

    def _depth(self, kind: Kind) -> int:
        requests = [sequence.request for sequence in list(self._waiting)]
        return sum(request.kind == kind for request in requests if request)


def _failure() -> EarlyfillError:
    return EarlyfillError("backend_error", "The model failed. Send the message again.")
