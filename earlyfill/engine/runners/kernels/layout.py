"""This module lays out the data that the kernels work on."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .vectors import Array

TILE_ROWS = 4
PAGE_TOKENS = 32
NO_WINDOW = 2**62

# A layer's projections.
QUERY, KEY, VALUE, ATTENTION_OUT, GATE, UP, DOWN = range(7)
EMBEDDING, HEAD = range(2)
FLOAT32, FLOAT16, BFLOAT16, QUANTISED = range(4)

# A matrix is a record, since each may have its own type. Its weights lie in panels, each of which
# has those of WIDTH outputs, input by input.
MATRIX = np.dtype(
    [
        (name, np.int64)
        for name in (
            "kind",
            "inputs",
            "panels",
            "panel_bytes",
            "address",  # of the first panel
            "bias",  # the address of a float32 for each output
            "multiply",  # the addresses of a quantised type's routines
            "read",
        )
    ]
)
Matrix: TypeAlias = Any


class Weights(NamedTuple):
    memory: Array  # what the matrices point into
    vocabulary_matrices: Array  # EMBEDDING and HEAD
    matrices: Array  # [layer, projection]
    attention_norm: Array  # [layer, hidden]
    query_norm: Array  # [layer, head_size]; no layers if the model has none
    key_norm: Array
    mlp_norm: Array
    final_norm: Array
    windows: Array  # [layer]: how many positions a token sees, with its own
    rotates: Array  # [layer]: whether it has RoPE
    rope_frequencies: Array
    rope_scale: float
    norm_epsilon: float
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    is_quantised: bool  # whether any matrix is, so that its inputs must be rounded
    cache_item_bytes: int  # 4 for float32, or 2 for float16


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
    queries: Array
    keys: Array
    values: Array
    attended: Array
    gated: Array
    rounded: Array  # the inputs of the next product, in 8 bits
    sums: Array  # [thread, row, WIDTH]: the products with one panel
    rotation: Array  # [row, (cos, sin), frequency]
    scores: Array  # [thread, TILE_ROWS, position]
    divisors: Array  # [thread, TILE_ROWS]
    logits: Array
