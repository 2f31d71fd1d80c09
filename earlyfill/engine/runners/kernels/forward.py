"""The whole forward pass is one compiled call, which every thread enters."""

import hashlib
import math
from pathlib import Path
from typing import Any

import numpy as np
from numba import njit

from .attention import attend, write_cache
from .layout import TILE_ROWS, Activations, Batch, Weights
from .matmul import project, project_gated, share
from .tickets import finish, goes_on, take, wait_for
from .vectors import WIDTH, Array, kernel, lane, load_weights

EMBED, ATTENTION_NORM, QKV, ROTATE, ATTEND, ATTENTION_OUT, MLP_NORM, GATE_UP, DOWN = range(9)
FINAL_NORM, HEAD = range(9, 11)

_TASKS_PER_THREAD = 2
# A long pass is cut finer, so that the others have work while one thread has lost its core.
_MOST_EXTRA_TASKS = 14


def plan_stages(weights: Weights, batch: Batch, threads: int) -> Array:
    """Return rows of (stage, layer, tasks). A stage starts when the one before it has finished."""
    extra = min(2 * ((len(batch.tokens) - 1) // TILE_ROWS), _MOST_EXTRA_TASKS)
    by_column = threads * _TASKS_PER_THREAD + extra
    by_row = min(threads, len(batch.tokens))
    layer = [
        (ATTENTION_NORM, 0, by_row),
        (QKV, 0, by_column),
        (ROTATE, 0, by_row),
        (ATTEND, 0, len(batch.blocks) * weights.kv_heads),
        (ATTENTION_OUT, 0, by_column),
        (MLP_NORM, 0, by_row),
        (GATE_UP, 0, by_column),
        (DOWN, 0, by_column),
    ]
    layers = np.tile(layer, (len(weights.attention_norm), 1))
    layers[:, 1] = np.arange(len(layers)) // len(layer)
    head = np.array([(FINAL_NORM, 0, 1), (HEAD, 0, by_column * 12)])
    embed = np.array([(EMBED, 0, by_row)])
    return np.concatenate([embed, layers, head] if len(batch.logit_rows) else [embed, layers])


@kernel
def _embed(weights: Weights, batch: Batch, work: Activations, row: int) -> None:
    index, column = divmod(batch.tokens[row], WIDTH)
    panel = weights.embedding.panels[0, index]
    for i in range(len(panel)):
        work.hidden[row, i] = lane(load_weights(panel, i * WIDTH), column)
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
def _rotate(weights: Weights, work: Activations, layer: int, row: int) -> None:
    half = weights.head_size // 2
    cos, sin = work.rotation[row, 0], work.rotation[row, 1]
    for head in range(weights.heads + weights.kv_heads):
        x = work.qkv[row, head * weights.head_size :]
        if len(weights.query_norm):
            gains = weights.query_norm if head < weights.heads else weights.key_norm
            _normalise(x, gains[layer], weights.norm_epsilon, x)
        y = x[half:]
        for i in range(half if weights.rotates[layer] else 0):
            x[i], y[i] = x[i] * cos[i] - y[i] * sin[i], y[i] * cos[i] + x[i] * sin[i]


@kernel
def _run_task(
    weights: Weights, batch: Batch, work: Activations, step: Array, task: int, thread: int
) -> None:
    stage, layer, tasks = step[0], step[1], step[2]
    rows = share(len(batch.tokens), task, tasks)
    if stage == EMBED:
        for row in rows:
            _embed(weights, batch, work, row)
    elif stage in (ATTENTION_NORM, MLP_NORM):
        gains = weights.attention_norm if stage == ATTENTION_NORM else weights.mlp_norm
        for row in rows:
            _normalise(work.hidden[row], gains[layer], weights.norm_epsilon, work.normed[row])
    elif stage == QKV:
        project(work.normed, weights.qkv, layer, work.qkv, False, task, tasks)
    elif stage == ROTATE:
        for row in rows:
            _rotate(weights, work, layer, row)
            write_cache(weights, batch, work.qkv, layer, row)
    elif stage == ATTEND:
        attend(weights, batch, work, layer, task, thread)
    elif stage == ATTENTION_OUT:
        project(work.attended, weights.attention_out, layer, work.hidden, True, task, tasks)
    elif stage == GATE_UP:
        project_gated(work.normed, weights.gate_up, layer, work.gated, task, tasks)
    elif stage == DOWN:
        project(work.gated, weights.down, layer, work.hidden, True, task, tasks)
    elif stage == FINAL_NORM:
        for i, row in enumerate(batch.logit_rows):
            _normalise(work.hidden[row], weights.final_norm, weights.norm_epsilon, work.normed[i])
    elif stage == HEAD:
        project(work.normed, weights.head, 0, work.logits, False, task, tasks)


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
