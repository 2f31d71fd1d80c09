"""This module times a few passes at start-up, as the best sizes depend on the model and device."""

import time
from collections.abc import Callable
from typing import Any

from .runners.interface import Chunk, Runner
from .scheduler import PassSizes

_FEWEST_PROMPT_ROWS, _MOST_ROWS = 32, 256  # a pass holds up to twice that, with decoding
_LEAST_GUESSING, _MOST_GUESSING = 4, 16
_WORTH_DOUBLING = 0.93  # of the time for a token, which twice the rows must get below
_LONGEST_SECONDS = 0.8  # running replies may have to wait for a pass
# Against a pass of one token.
_NEARLY_FREE, _BRIEF = 1.5, 3


def measure_pass_sizes(runner: Runner[Any], longest: int) -> PassSizes:
    """Time the runner to choose pass sizes. `longest` is the most tokens that a cache may hold."""
    cache = runner.new_cache()

    def seconds(rows: int) -> float:
        started = time.perf_counter()
        runner.run([Chunk(cache, 0, [0] * rows, [rows - 1])])
        return time.perf_counter() - started

    return pass_sizes(seconds, longest, can_guess=not runner.has_checkpoints)


def pass_sizes(seconds: Callable[[int], float], longest: int, can_guess: bool) -> PassSizes:
    """Choose pass sizes from timings. Guessing is off where a rollback needs a checkpoint."""
    times, rows = {1: min(seconds(1) for _ in range(3))}, 2
    while (rows := 2 * rows) <= min(longest, _MOST_ROWS):
        times[rows] = min(seconds(rows), seconds(rows))  # the first may have to allocate
        if rows > _FEWEST_PROMPT_ROWS and times[rows] / 2 > _WORTH_DOUBLING * times[rows // 2]:
            del times[rows]
            break
        if rows >= _FEWEST_PROMPT_ROWS and 2 * times[rows] > _LONGEST_SECONDS:
            break

    def most_rows(factor: float) -> int:
        return max(rows for rows, time in times.items() if time <= factor * times[1])

    brief = max(most_rows(_BRIEF), PassSizes.speculative)
    reply, free = max(*times, _FEWEST_PROMPT_ROWS), min(most_rows(_NEARLY_FREE), _MOST_GUESSING)
    guessing = max(free, _LEAST_GUESSING) if can_guess else 0
    return PassSizes(reply, brief, brief, guessing, 1, guesses_are_cheap=free >= _LEAST_GUESSING)
