"""How speculation is cut down when other users keep the engine busy."""

from ..backends.interface import SessionState
from ..predictors.interface import Typing
from ..predictors.marks import ends_sentence

CROWDED = 0.5  # the load from other users at which speculation is cut to what pays best
CROWDED_CHARS = 24  # then, text is prefilled in pieces of this size
# Merely receiving a key takes a core from the engine for half a millisecond. So above this load
# and this many keys a second in all, clients are asked to send only when their typist pauses.
SATURATED, SATURATED_KEYS, DEBOUNCE_MS = 0.8, 40, 400
OVERLOAD_DEBOUNCE_MS = 3000  # nothing is done with the keys then, so hardly any should come


def crowded_silence(typing: Typing) -> float:
    """How long a pause must be, on a crowded engine, to be worth the first text of a reply."""
    return 0 if ends_sentence(typing.text) else min(4 * typing.gap, 0.6)


def debounce_ms(state: SessionState, *, many_keys: bool) -> int:
    """The pause that a client should wait for before it sends its text box."""
    if state.is_overloaded:
        return OVERLOAD_DEBOUNCE_MS
    return DEBOUNCE_MS if many_keys and state.load > SATURATED else 0
