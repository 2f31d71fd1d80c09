"""This module packs a Llama-family transformers model as the kernels' weights, losing no bits."""

import ctypes
import math
import mmap
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from .layout import Matrix, Weights
from .vectors import CACHE_LINE_BYTES, WIDTH, Array

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "smollm3")
_FIXED_ROPES = ("default", "linear", "llama3", "yarn")
_STORAGE: dict[torch.dtype, type[np.generic]] = {
    torch.bfloat16: np.int16,
    torch.float16: np.uint16,
    torch.float32: np.float32,
}
_NO_WINDOW = 2**62


def why_unsupported(config: Any) -> str | None:
    if config.model_type not in _FAMILIES:
        return f"its type is {config.model_type}"
    if config.hidden_act != "silu":
        return f"its activation is {config.hidden_act}"
    if getattr(config, "quantization_config", None) or config.dtype not in (None, *_STORAGE):
        return "its weights are not plain floats"
    if config.rope_parameters["rope_type"] not in _FIXED_ROPES:
        return f"its RoPE is {config.rope_parameters['rope_type']}"
    return None


def aligned_zeros(shape: tuple[int, ...], dtype: type[np.generic]) -> Array:
    """Return zeros that start on a cache line, so that no vector straddles two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + CACHE_LINE_BYTES, np.uint8)
    start = -raw.ctypes.data % CACHE_LINE_BYTES
    return raw[start : start + size].view(dtype).reshape(shape)


@torch.no_grad()
def pack(model: Any, consume: bool = False) -> Weights:
    body, config = model.model, model.config
    attentions = [layer.self_attn for layer in body.layers]
    mlps = [layer.mlp for layer in body.layers]
    matrix = partial(_matrix, consume=consume)
    tied = model.lm_head.weight.data_ptr() == body.embed_tokens.weight.data_ptr()
    head = matrix([[model.lm_head]])
    head_norms = attentions if hasattr(attentions[0], "q_norm") else []
    return Weights(
        embedding=head if tied else matrix([[body.embed_tokens]]),
        attention_norm=_gains([layer.input_layernorm for layer in body.layers]),
        qkv=matrix([[each.q_proj, each.k_proj, each.v_proj] for each in attentions]),
        query_norm=_gains([each.q_norm for each in head_norms]),
        key_norm=_gains([each.k_norm for each in head_norms]),
        attention_out=matrix([[each.o_proj] for each in attentions]),
        mlp_norm=_gains([layer.post_attention_layernorm for layer in body.layers]),
        gate_up=matrix([[each.gate_proj, each.up_proj] for each in mlps], alternate=True),
        down=matrix([[each.down_proj] for each in mlps]),
        final_norm=_gains([body.norm])[0],
        head=head,
        windows=np.array([_window(config, layer) for layer in range(len(mlps))], np.int64),
        rotates=np.array([getattr(each, "use_rope", True) for each in attentions], np.bool_),
        rope_frequencies=body.rotary_emb.inv_freq.float().numpy().copy(),
        rope_scale=float(body.rotary_emb.attention_scaling),
        norm_epsilon=float(config.rms_norm_eps),
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=attentions[0].head_dim,
    )


def _window(config: Any, layer: int) -> int:
    if config.model_type == "mistral":
        slides = config.sliding_window is not None
    else:
        kinds = getattr(config, "layer_types", None)
        slides = config.model_type != "llama" and bool(kinds and kinds[layer] != "full_attention")
    return config.sliding_window if slides else _NO_WINDOW


def _gains(norms: Sequence[Any]) -> Array:
    if not norms:
        return np.zeros((0, 0), np.float32)
    return np.stack([norm.weight.float().numpy() for norm in norms])


def _matrix(layers: Sequence[Sequence[Any]], consume: bool, alternate: bool = False) -> Matrix:
    """Fuse each layer's projections into one: end to end, or a panel of each in turn."""

    def fuse(parts: list[torch.Tensor]) -> torch.Tensor:
        if alternate:
            return torch.stack([_cut(part) for part in parts], dim=1).flatten(0, 1)
        return _cut(torch.cat(parts) if len(parts) > 1 else parts[0])

    bias = np.stack([fuse([_bias(part) for part in parts]).flatten().numpy() for parts in layers])
    dtype, inputs = layers[0][0].weight.dtype, layers[0][0].weight.shape[1]
    panels = aligned_zeros((len(layers), bias.shape[1] // WIDTH, inputs, WIDTH), _STORAGE[dtype])
    for target, parts in zip(panels, layers, strict=True):
        fused, packed = fuse([part.weight for part in parts]), torch.from_numpy(target).view(dtype)
        if dtype == torch.bfloat16:  # paired as `load_weights` expects
            fused = fused.unflatten(1, (2, WIDTH // 2)).permute(0, 3, 2, 1)
            packed.unflatten(2, (WIDTH // 2, 2)).copy_(fused)
        else:
            packed.copy_(fused.transpose(1, 2))
        for part in parts if consume else ():
            _free(part.weight)
    return Matrix(panels, bias)


def _free(weight: torch.Tensor) -> None:
    """Free a weight's pages now. A mapped file would keep them until its last view has gone."""
    start = weight.data_ptr() + -weight.data_ptr() % mmap.PAGESIZE
    length = (weight.data_ptr() + weight.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if sys.platform != "win32" and length > 0:
        pages = ctypes.c_void_p(start), ctypes.c_size_t(length)
        ctypes.CDLL(None).madvise(*pages, mmap.MADV_DONTNEED)
    weight.data = weight.new_empty(0)


def _bias(projection: Any) -> torch.Tensor:
    bias: torch.Tensor | None = getattr(projection, "bias", None)
    return torch.zeros(len(projection.weight), 1) if bias is None else bias.float()[:, None]


def _cut(weight: torch.Tensor) -> torch.Tensor:
    """Reshape [output, input] to [panel, WIDTH, input], padding it with zeros."""
    if padding := -len(weight) % WIDTH:
        weight = torch.nn.functional.pad(weight, (0, 0, 0, padding))
    return weight.reshape(-1, WIDTH, weight.shape[1])
