"""The whole forward pass is one compiled call, which every thread enters."""

import hashlib
import math
from pathlib import Path
from typing import Any

import numpy as np
from numba import njit

from . import layout
from .attention import attend, write_cache
from .layout import TILE_ROWS, Activations, Batch, Weights
from .matmul import project, project_gated, read_output, share
from .rounding import round_row
from .tickets import finish, goes_on, take, wait_for
from .vectors import Array, kernel

EMBED, ATTENTION_NORM, QKV, ROTATE, ATTEND, ROUND_ATTENDED, ATTENTION_OUT = range(7)
MLP_NORM, GATE_UP, ROUND_GATED, DOWN, FINAL_NORM, HEAD = range(7, 13)

_TASKS_PER_THREAD = 2
# A long pass is cut finer, so that the others have work while one thread has lost its core.
_MOST_EXTRA_TASKS = 14


def plan_stages(weights: Weights, batch: Batch, threads: int) -> Array:
    """Return rows of (stage, layer, tasks). A stage starts when the one before it has finished."""
    extra = min(2 * ((len(batch.tokens) - 1) // TILE_ROWS), _MOST_EXTRA_TASKS)
    by_column = threads * _TASKS_PER_THREAD + extra
    by_row = min(threads, len(batch.tokens))
    by_rounded_row = by_row if weights.is_quantised else 0
    caching = [(ATTENTION_NORM, 0, by_row), (QKV, 0, by_column), (ROTATE, 0, threads)]
    rest = [
        (ATTEND, 0, len(batch.blocks) * weights.kv_heads),
        (ROUND_ATTENDED, 0, by_rounded_row),
        (ATTENTION_OUT, 0, by_column),
        (MLP_NORM, 0, by_row),
        (GATE_UP, 0, by_column),
        (ROUND_GATED, 0, by_rounded_row),
        (DOWN, 0, by_column),
    ]
    layers = np.tile(caching + rest, (len(weights.attention_norm), 1))
    layers[:, 1] = np.arange(len(layers)) // len(caching + rest)
    embed = np.array([(EMBED, 0, by_row)])
    if not len(batch.logit_rows):  # nothing needs the last layer's output
        return np.concatenate([embed, layers[: -len(rest)]])
    return np.concatenate([embed, layers, [(FINAL_NORM, 0, 1), (HEAD, 0, by_column * 12)]])


@kernel
def _embed(weights: Weights, batch: Batch, work: Activations, row: int) -> None:
    read_output(weights.vocabulary_matrices[layout.EMBEDDING], batch.tokens[row], work.hidden[row])
    for i, frequency in enumerate(weights.rope_frequencies):
        angle = np.float32(batch.positions[row]) * frequency  # rounded as transformers rounds it
        work.rotation[row, 0, i] = math.cos(angle) * weights.rope_scale
        work.rotation[row, 1, i] = math.sin(angle) * weights.rope_scale


@kernel
def _normalise(x: Array, gain: Array, epsilon: float, out: Array) -> None:
    squares = 0.0
    for i in range(len(gain)):
        squares += x[i] * x[i]
    scale = np.float32(1 / math.sqrt(squares / len(gain) + epsilon))
    for i in range(len(gain)):
        out[i] = x[i] * scale * gain[i]


@kernel
def _norm_row(weights: Weights, work: Activations, gain: Array, source: int, target: int) -> None:
    _normalise(work.hidden[source], gain, weights.norm_epsilon, work.normed[target])
    if weights.is_quantised:
        round_row(work.normed, target, len(gain), work.rounded)


@kernel
def _rotate(weights: Weights, x: Array, gains: Array, rotation: Array, layer: int) -> None:
    """Normalise and rotate the head at the start of `x`."""
    half = weights.head_size // 2
    cos, sin, y = rotation[0], rotation[1], x[half:]
    if len(gains):
        _normalise(x, gains[layer], weights.norm_epsilon, x)
    for i in range(half if weights.rotates[layer] else 0):
        x[i], y[i] = x[i] * cos[i] - y[i] * sin[i], y[i] * cos[i] + x[i] * sin[i]


@kernel
def _rotate_and_cache(
    weights: Weights, batch: Batch, work: Activations, layer: int, head: int
) -> None:
    """Work by key head, since neighbouring positions of a key share their cache lines."""
    size, group = weights.head_size, weights.heads // weights.kv_heads
    for row, rotation in enumerate(work.rotation):
        for query in range(head * group, (head + 1) * group):
            _rotate(weights, work.queries[row, query * size :], weights.query_norm, rotation, layer)
        _rotate(weights, work.keys[row, head * size :], weights.key_norm, rotation, layer)
        write_cache(weights, batch, work, layer, head, row)


@kernel
def _run_task(
    weights: Weights, batch: Batch, work: Activations, step: Array, task: int, thread: int
) -> None:
    stage, layer, tasks = step[0], step[1], step[2]
    rows, matrices = share(len(batch.tokens), task, tasks), weights.matrices[layer]
    rounded, sums = work.rounded, work.sums[thread]
    if stage == EMBED:
        for row in rows:
            _embed(weights, batch, work, row)
    elif stage in (ATTENTION_NORM, MLP_NORM):
        gains = weights.attention_norm if stage == ATTENTION_NORM else weights.mlp_norm
        for row in rows:
            _norm_row(weights, work, gains[layer], row, row)
    elif stage == QKV:
        for index, out in enumerate((work.queries, work.keys, work.values)):
            matrix = matrices[layout.QUERY + index]
            project(
                work.normed, rounded, matrix, share(matrix.panels, task, tasks), sums, out, False
            )
    elif stage == ROTATE:
        for head in share(weights.kv_heads, task, tasks):
            _rotate_and_cache(weights, batch, work, layer, head)
    elif stage == ATTEND:
        attend(weights, batch, work, layer, task, thread)
    elif stage == GATE_UP:
        panels = share(matrices[layout.GATE].panels, task, tasks)
        project(work.normed, rounded, matrices[layout.GATE], panels, sums, work.gated, False)
        project_gated(work.normed, rounded, matrices[layout.UP], panels, sums, work.gated)
    elif stage == FINAL_NORM:
        for i, row in enumerate(batch.logit_rows):
            _norm_row(weights, work, weights.final_norm, row, i)
    elif stage == HEAD:
        head = weights.vocabulary_matrices[layout.HEAD]
        panels = share(head.panels, task, tasks)
        project(work.normed, rounded, head, panels, sums, work.logits, False)
    else:  # attention and the MLP end alike, by adding a projection to the hidden state
        is_attention = stage in (ROUND_ATTENDED, ATTENTION_OUT)
        x = work.attended if is_attention else work.gated
        matrix = matrices[layout.ATTENTION_OUT if is_attention else layout.DOWN]
        if stage in (ROUND_ATTENDED, ROUND_GATED):
            for row in rows:
                round_row(x, row, matrix.inputs, rounded)
        else:
            project(x, rounded, matrix, share(matrix.panels, task, tasks), sums, work.hidden, True)


def _compile() -> Any:
    # Numba's disk cache watches this file alone, but its key covers closures: put the rest in one.
    sources = sorted(Path(__file__).parent.glob("*.py"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).digest()
    version = int.from_bytes(digest[:7])

    def forward(
        weights: Weights, batch: Batch, work: Activations, plan: Array, tickets: Array, thread: int
    ) -> int:
        ticket, first = take(tickets), 0
        for index in range(len(plan)):
            tasks = plan[index, 2]
            while ticket < first + tasks:
                wait_for(tickets, first)
                if goes_on(tickets):
                    _run_task(weights, batch, work, plan[index], ticket - first, thread)
                finish(tickets)
                ticket = take(tickets)
            first += tasks
        if thread == 0:
            wait_for(tickets, first)
        return version

    try:
        return njit(nogil=True, cache=True)(forward)
    except RuntimeError:  # no folder is writable, so every start compiles
        return njit(nogil=True)(forward)


forward = _compile()
