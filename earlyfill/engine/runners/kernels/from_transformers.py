"""This module makes the kernels' weights from a Llama-family transformers model."""

import ctypes
import mmap
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from .layout import NO_WINDOW, Weights
from .packing import FLOAT_KINDS, Projection, pack_matrices
from .vectors import Array

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "smollm3")
_FIXED_ROPES = ("default", "linear", "llama3", "yarn")


def why_unsupported(config: Any) -> str | None:
    if config.model_type not in _FAMILIES:
        return f"its type is {config.model_type}"
    if config.hidden_act != "silu":
        return f"its activation is {config.hidden_act}"
    if getattr(config, "quantization_config", None) or config.dtype not in (None, *FLOAT_KINDS):
        return "its weights are not plain floats"
    if config.rope_parameters["rope_type"] not in _FIXED_ROPES:
        return f"its RoPE is {config.rope_parameters['rope_type']}"
    return None


@torch.no_grad()
def pack(model: Any, consume: bool = False) -> Weights:
    """With `consume`, each weight is freed once it is packed, which leaves `model` unusable."""
    body, config = model.model, model.config
    attentions = [layer.self_attn for layer in body.layers]
    projection = partial(_projection, consume=consume)
    tied = model.lm_head.weight.data_ptr() == body.embed_tokens.weight.data_ptr()
    head = projection(model.lm_head)
    linears = [
        (
            each.q_proj,
            each.k_proj,
            each.v_proj,
            each.o_proj,
            mlp.gate_proj,
            mlp.up_proj,
            mlp.down_proj,
        )
        for each, mlp in ((layer.self_attn, layer.mlp) for layer in body.layers)
    ]
    layers = [list(map(projection, layer)) for layer in linears]
    head_norms = attentions if hasattr(attentions[0], "q_norm") else []
    return Weights(
        *pack_matrices(head if tied else projection(body.embed_tokens), head, layers),
        attention_norm=_gains([layer.input_layernorm for layer in body.layers]),
        query_norm=_gains([each.q_norm for each in head_norms]),
        key_norm=_gains([each.k_norm for each in head_norms]),
        mlp_norm=_gains([layer.post_attention_layernorm for layer in body.layers]),
        final_norm=_gains([body.norm])[0],
        windows=np.array([_window(config, layer) for layer in range(len(layers))], np.int64),
        rotates=np.array([getattr(each, "use_rope", True) for each in attentions], np.bool_),
        rope_frequencies=body.rotary_emb.inv_freq.float().numpy().copy(),
        rope_scale=float(body.rotary_emb.attention_scaling),
        norm_epsilon=float(config.rms_norm_eps),
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=attentions[0].head_dim,
        vocabulary=config.vocab_size,
        is_quantised=False,
        cache_item_bytes=4,
    )


def _window(config: Any, layer: int) -> int:
    if config.model_type == "mistral":
        slides = config.sliding_window is not None
    else:
        kinds = getattr(config, "layer_types", None)
        slides = config.model_type != "llama" and bool(kinds and kinds[layer] != "full_attention")
    return config.sliding_window if slides else NO_WINDOW


def _gains(norms: Sequence[Any]) -> Array:
    if not norms:
        return np.zeros((0, 0), np.float32)
    return np.stack([norm.weight.float().numpy() for norm in norms])


def _projection(module: Any, consume: bool) -> Projection:
    weight, bias = module.weight, getattr(module, "bias", None)
    return Projection(
        weight.dtype,
        outputs=weight.shape[0],
        inputs=weight.shape[1],
        read=lambda: weight.contiguous().view(torch.uint8).numpy(),
        bias=None if bias is None else bias.float().numpy(),
        release=lambda: _free(weight) if consume else None,
    )


def _free(weight: torch.Tensor) -> None:
    """Free a weight's pages now. A mapped file would keep them until its last view has gone."""
    start = weight.data_ptr() + -weight.data_ptr() % mmap.PAGESIZE
    length = (weight.data_ptr() + weight.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if sys.platform != "win32" and length > 0:
        pages = ctypes.c_void_p(start), ctypes.c_size_t(length)
        ctypes.CDLL(None).madvise(*pages, mmap.MADV_DONTNEED)
    weight.data = weight.new_empty(0)
