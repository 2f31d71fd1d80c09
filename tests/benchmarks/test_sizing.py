import pytest

from benchmarks.sizing import Machine, tokens_computed, wait_ms
from earlyfill.bench.replay import Measurement
from earlyfill.bench.traces import Trace
from earlyfill.protocol import Stats

MACHINE = Machine(pass_ms=50, tokens_a_second=100)


def turn(mode, **stats):
    return Measurement("", mode, "", "", 0, 0, 0, Stats(prompt_tokens=220, **stats))


def typed_for(ms):
    return Trace(events=[(ms - 300, 0, 0, "a")], submit_ms=ms, text="a")


OFF = turn("off", reused_tokens=20)
PREFILLED = turn("prefill", reused_tokens=210)


@pytest.mark.parametrize(
    ("measured", "typing_ms", "first", "tenth"),
    [
        (OFF, 5000, 2000, 2450),
        (PREFILLED, 5000, 100, 550),
        (PREFILLED, 1000, 1100, 1550),  # the paste outlasts the typing
        (turn("draft", adoption="whole", drafted_tokens=16), 5000, 0, 200),
        (turn("draft", adoption="whole", drafted_tokens=1), 5000, 0, 450),
        (turn("draft", adoption="part", reused_tokens=210, drafted_tokens=9), 5000, 100, 550),
    ],
)
def test_waits_worked_out_on_paper(measured, typing_ms, first, tenth):
    waits = [wait_ms(MACHINE, measured, OFF, typed_for(typing_ms), tokens) for tokens in (1, 10)]
    assert waits == [first, tenth]


def test_a_drafted_token_is_counted_once():
    counts = {"reused_tokens": 220, "speculative_tokens": 230, "drafted_tokens": 16}
    assert tokens_computed(turn("draft", output_tokens=40, **counts)) == 230 + 24
