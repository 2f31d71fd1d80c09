"""What one server's speculators have in common. None of it is text."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median

from ..predictors.fitted import default_predictor
from ..predictors.interface import Predictor

# The 10th, 30th, 50th, 70th and 90th percentiles in real typing, from the last key to the submit.
_ENTER_DELAYS = (0.15, 0.21, 0.3, 0.45, 1.6)
_CLICK_DELAYS = (1.1, 1.4, 1.8, 2.2, 3.3)
_HUMAN_DELAYS = 0.05, 6  # a quicker submit is a program's, and a slower one needs no haste
_UNMEASURED_SECONDS = 0.6
_SAMPLE, _ENOUGH_DELAYS = 9, 4
_OWN_WEIGHT = 8  # of a typist's own delay, against someone else's


class Timing:
    """How soon people send, and how long the engine takes."""

    def __init__(self) -> None:
        self._send_delays: deque[float] = deque(maxlen=40)
        self._first_texts: deque[float] = deque(maxlen=15)

    @property
    def first_text_seconds(self) -> float:
        return median(self._first_texts or [_UNMEASURED_SECONDS])

    def add_first_text(self, seconds: float) -> None:
        self._first_texts.append(seconds)

    def add_send_delay(self, seconds: float, own: deque[float]) -> None:
        if _HUMAN_DELAYS[0] < seconds < _HUMAN_DELAYS[1]:
            self._send_delays.append(seconds)
            own.append(seconds)

    def send_delays(self, own: Sequence[float], *, can_pause: bool) -> tuple[float, ...]:
        """Evenly spaced percentiles of what to expect from a typist with these delays so far."""
        # Allowing for an Enter from people who click costs a few passes, but it would cost most
        # of a message's requests.
        is_known = len(self._send_delays) >= _ENOUGH_DELAYS and not can_pause
        usual = [] if is_known else [*_ENTER_DELAYS * 2, *_CLICK_DELAYS]
        seen = [*self._send_delays, *list(own) * _OWN_WEIGHT]
        delays = sorted([*usual, *seen])
        return tuple(delays[int((at + 0.5) * len(delays) / _SAMPLE)] for at in range(_SAMPLE))


@dataclass
class Shared:
    predictor: Predictor | None = None  # the host's, which replaces ours and the model's
    timing: Timing = field(default_factory=Timing)
    spare_requests: float = 0  # what sent messages have left of --draft-requests

    def __post_init__(self) -> None:
        default_predictor()  # loads it, so that no key has to wait for that
