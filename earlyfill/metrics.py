"""`/metrics` reports these. Labels come from fixed sets, so no user's text or name gets in."""

import time

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, Metric

from .comparison import Comparison
from .core import Mode, Usage
from .slow_turns import SlowTurn, SlowTurns

_WAIT_BUCKETS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class _Process(ProcessCollector):
    """The library's CPU time is for Linux only, and counts in 10 ms ticks."""

    def collect(self) -> list[Metric]:
        others = [each for each in super().collect() if each.name != "process_cpu_seconds"]
        cpu = CounterMetricFamily("process_cpu_seconds", "Of all threads.", time.process_time())
        return [cpu, *others]


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        _Process(registry=registry)
        self.comparison, self.slow_turns = Comparison(), SlowTurns()

        def counter(name: str, about: str, *labels: str) -> Counter:
            return Counter(f"earlyfill_{name}", about, labels, registry=registry)

        def gauge(name: str, about: str, *labels: str) -> Gauge:
            return Gauge(f"earlyfill_{name}", about, labels, registry=registry)

        def wait(name: str, about: str) -> Histogram:
            name = f"earlyfill_{name}_seconds"
            return Histogram(name, about, ["mode"], registry=registry, buckets=_WAIT_BUCKETS)

        self.connections = gauge("connections", "Open WebSockets.")
        self.conversations = gauge("conversations", "Conversations in memory.")
        self.errors = counter("errors", "Errors sent to clients.", "code")
        self._turns = counter("turns", "Finished turns.", "mode", "reason")
        self._adoptions = counter("draft_adoptions", "Turns in mode draft.", "adoption")
        self.drafts = counter("drafts", "Drafts that were asked of the backend.", "outcome")
        self.shown_drafts = counter("shown_drafts", "Drafts shown at a submit.", "outcome")
        self.extra_requests = counter("extra_requests", "Requests that gave no reply.", "kind")
        self.saved_seconds = counter("saved_seconds", "Waiting that adopted drafts did early.")
        self.completions = counter("completions", "Completions of the API route.", "outcome")
        self.misses = counter("misses", "Typed messages that adopted no draft.", "field")
        self._slow = counter("slow_turns", "Completions that waited over a second.", "cause")
        self._slow_seconds = counter("slow_turn_seconds", "What they waited.", "cause")
        self.channels = gauge("channels", "Text boxes whose hint is being worked on.")
        self.typing_sockets = gauge("typing_sockets", "Open sockets of attached pages.", "state")
        self.known_chat_bytes = gauge(
            "known_chat_bytes", "Memory in the chats that pages can prove."
        )
        self.first_text = wait("first_text", "From a submit to its first text.")
        self._queue = wait("queue", "From a submit to the start of its work.")
        self._prefill = wait("prefill", "From there to its first token.")
        self.queue_depth = gauge("queue_depth", "Conversations with work to do.", "kind")
        self.load = gauge("engine_load", "The share of the last seconds that the engine was busy.")
        self.computed = counter("computed_tokens", "Tokens through the model.", "kind")
        self.speculated = counter("speculative_tokens", "Tokens computed early.", "outcome")
        self.dropped_speculation = counter("shed", "Speculation that was given up.", "reason")
        self.cache_bytes = gauge("cache_bytes", "Memory in the local engine's caches.")
        self.cache_limit = gauge("cache_limit_bytes", "The most that they may take.")
        self.evictions = counter("cache_evictions", "Caches dropped for memory.", "kind")
        self.restored_tokens = counter("restored_tokens", "Tokens that came from slot files.")
        self.cache_files = counter("cache_files", "Uses of the cache folder.", "event")

    def count_turn(self, mode: Mode, reason: str, usage: Usage) -> None:
        self._turns.labels(mode, reason).inc()
        if mode == "draft" and usage.adoption:
            self._adoptions.labels(usage.adoption).inc()
        for histogram, ms in (
            (self.first_text, usage.first_token_ms),
            (self._queue, usage.queue_ms),
            (self._prefill, usage.prefill_ms),
        ):
            if ms is not None:
                histogram.labels(mode).observe(ms / 1000)

    def count_slow_turn(self, turn: SlowTurn) -> None:
        self.slow_turns.add(turn)
        self._slow.labels(turn.cause).inc()
        self._slow_seconds.labels(turn.cause).inc(turn.wait_ms / 1000)

    def count_speculation(self, tokens: int, wasted: int) -> None:
        self.speculated.labels("useful").inc(tokens - wasted)
        self.speculated.labels("wasted").inc(wasted)
