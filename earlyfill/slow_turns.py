"""A slow turn has figures and a cause, and nobody's text. This module keeps and describes them."""

from collections import Counter, deque
from typing import Literal, NamedTuple, TypeAlias

Cause: TypeAlias = Literal[
    "system_changed",
    "tools_changed",
    "history_changed",
    "displaced",
    "unloaded",
    "no_checkpoint",
    "new_text",
    "queued",
    "unknown",
]

SLOW_SECONDS, _KEPT_TURNS = 1, 100
REASONS: dict[Cause, str] = {
    "system_changed": "the system prompt changed",
    "tools_changed": "the tools changed",
    "history_changed": "the history changed",
    "displaced": "another request had taken its place in the cache",
    "unloaded": "the model had been unloaded, or the engine had restarted",
    "no_checkpoint": "the model couldn't roll its cache back to where the prompt parted",
    "new_text": "most of that was new",
    "queued": "it waited behind another request or a warm-up",
    "unknown": "the cause isn't certain",
}
_MORE_SLOTS = {
    "ollama": "Add a slot with OLLAMA_NUM_PARALLEL, and tell earlyfill with --backend-slots.",
    "llama-server": "Add a slot with --parallel, or raise --cache-ram.",
    "": "Let the engine serve more requests at once.",
}
# For each cause, its cure on a backend, or under "" on any other.
_CURES: dict[Cause, dict[str, str]] = {
    "system_changed": {
        "": "Move whatever varies, such as a clock, to the last message, and edit instructions "
        "between sessions."
    },
    "tools_changed": {"": "Switch modes and add tools early in a session, or in a new one."},
    "history_changed": {"": "Have the application only add to a history, and trim it seldom."},
    "displaced": _MORE_SLOTS,
    "queued": _MORE_SLOTS,
    "unloaded": {
        "ollama": "Raise keep_alive, as with OLLAMA_KEEP_ALIVE=8h.",
        "llama-server": "Give llama-server --slot-save-path, and earlyfill --remember-chats.",
        "": "Keep the model loaded for longer.",
    },
    "no_checkpoint": {
        "llama-server": "Raise --ctx-checkpoints, or for a sliding window give --swa-full."
    },
}


class SlowTurn(NamedTuple):
    wait_ms: int
    prompt_tokens: int | None
    computed_tokens: int | None
    cause: Cause
    where: str | None = None  # for a change, such as "line 3 of 410"
    cure: str | None = None

    def __str__(self) -> str:
        waited, reason = f"Waited {seconds_text(self.wait_ms / 1000)}.", REASONS[self.cause]
        reason += f" at {self.where}" if self.where else ""
        if self.computed_tokens is None or self.cause == "queued":
            return f"{waited} {reason[0].upper()}{reason[1:]}."
        computed = f"{self.computed_tokens:,} of {self.prompt_tokens:,} tokens were computed"
        joint = {"new_text": ", and", "unknown": ", and"}.get(self.cause, " again, because")
        return f"{waited} {computed}{joint} {reason}."


class SlowTurns:
    def __init__(self) -> None:
        self.recent: deque[SlowTurn] = deque(maxlen=_KEPT_TURNS)  # the oldest first
        self.counts, self.lost_ms = Counter[Cause](), Counter[Cause]()  # since the start

    def add(self, turn: SlowTurn) -> None:
        self.recent.append(turn)
        self.counts[turn.cause] += 1
        self.lost_ms[turn.cause] += turn.wait_ms


def cure_for(cause: Cause, backend: str) -> str | None:
    cures = _CURES.get(cause, {})
    return cures.get(backend) or cures.get("")


def seconds_text(seconds: float) -> str:
    return f"{seconds:,.{int(seconds < 10)}f} s"
