"""This module lays out the data that the kernels work on."""

from typing import NamedTuple

from .vectors import Array

TILE_ROWS = 4
PAGE_TOKENS = 32


class Matrix(NamedTuple):
    """A matrix holds one projection for all layers.

    A panel is the weights of WIDTH outputs, input by input.
    """

    panels: Array  # [layer, panel, input, WIDTH]
    bias: Array  # [layer, output]


class Weights(NamedTuple):
    embedding: Matrix
    attention_norm: Array  # [layer, hidden]
    qkv: Matrix
    query_norm: Array  # [layer, head_size]; no layers if the model has none
    key_norm: Array
    attention_out: Matrix
    mlp_norm: Array
    gate_up: Matrix  # panels of gate and up take turns
    down: Matrix
    final_norm: Array
    head: Matrix
    windows: Array  # [layer]: how many positions a token sees, with its own
    rotates: Array  # [layer]: whether it has RoPE
    rope_frequencies: Array
    rope_scale: float
    norm_epsilon: float
    heads: int
    kv_heads: int
    head_size: int


class Batch(NamedTuple):
    """A batch holds the new tokens of several sequences, one to a row."""

    tokens: Array
    positions: Array
    sequences: Array  # each row's line in `pages`
    pages: Array  # [sequence, page]: addresses of cache pages
    blocks: Array  # [block, (first row, rows)]: runs of at most TILE_ROWS rows of one sequence
    logit_rows: Array


class Activations(NamedTuple):
    """These arrays are the working memory of one pass. Rows are padded to whole vectors."""

    hidden: Array
    normed: Array
    qkv: Array
    attended: Array
    gated: Array
    rotation: Array  # [row, (cos, sin), frequency]
    scores: Array  # [thread, TILE_ROWS, position]
    divisors: Array  # [thread, TILE_ROWS]
    logits: Array
