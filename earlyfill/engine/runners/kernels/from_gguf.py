"""This module makes the kernels' weights from a Llama-family GGUF file, keeping their types."""

import re
from functools import cached_property
from typing import Any

import numpy as np
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from .dots import DotPath
from .gguf_tensors import GgufTensors
from .layout import NO_WINDOW, Weights
from .packing import Projection, pack_matrices
from .vectors import Array

_FAMILIES = ("llama", "qwen2", "qwen3", "smollm3")  # a Mistral's file is a llama
_ROTATE_NEIGHBOURS = ("llama", "smollm3")  # the kernels rotate a head's halves
_SMOLLM3_WITHOUT_ROPE = 4  # every so many layers
_PROJECTIONS = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
_SIZES = ("feed_forward_length", "attention.head_count", "attention.head_count_kv")
_OWN_PARTS = {"attn_q_norm": "qwen3", "attn_k_norm": "qwen3", "rope_freqs": "llama"}
_BIASED = {"output", *_PROJECTIONS}
_PARTS = {"token_embd", "attn_norm", "ffn_norm", "output_norm", *_OWN_PARTS, *_BIASED}


class GgufWeights:
    def __init__(self, path: str, metadata: dict[str, Any]) -> None:
        self._path, self._metadata = path, metadata
        self._family = metadata["general.architecture"]

    @cached_property
    def _tensors(self) -> GgufTensors:
        return GgufTensors(self._path, self._metadata.get("split.count", 1))

    def why_unsupported(self) -> str | None:
        if self._family not in _FAMILIES:
            return f"its architecture is {self._family}"
        if kind := self._tensors.unknown_type():
            return f"it has weights of the type {kind}"
        if unknown := min((n for n in self._tensors.unused if not self._is_known(n)), default=""):
            return f"it has the tensor {unknown}"
        if any(isinstance(self._get(name), list) for name in _SIZES):
            return "it gives sizes layer by layer"
        if (scaling := self._get("rope.scaling.type")) not in (None, "none", "linear", "yarn"):
            return f"its RoPE is {scaling}"
        sizes = [self._get(name) for name in ("attention.value_length", "rope.dimension_count")]
        if self._get("attention.causal") is False or set(sizes) - {None, self._head_size()}:
            return "its attention is of an unusual kind"
        return None

    def pack(self, path: DotPath | None = None) -> Weights:
        tensors, size = self._tensors, self._head_size()
        hidden, inner = self._need("embedding_length"), self._need("feed_forward_length")
        heads, layers = self._need("attention.head_count"), range(self._need("block_count"))
        kv_heads = self._need("attention.head_count_kv", heads)
        if heads % kv_heads or size % 2:
            raise ValueError("its numbers of heads and of their dimensions don't fit together")
        queries, keys = (heads * size, hidden), (kv_heads * size, hidden)
        shapes = (
            queries,
            keys,
            keys,
            queries[::-1],
            (inner, hidden),
            (inner, hidden),
            (hidden, inner),
        )

        def layer(index: int) -> list[Projection]:
            names = (f"blk.{index}.{name}" for name in _PROJECTIONS)
            query, key, *rest = map(tensors.projection, names, shapes)
            if self._family in _ROTATE_NEIGHBOURS:
                query, key = _in_halves(query, size), _in_halves(key, size)
            return [query, key, *rest]

        def gains(name: str, length: int) -> Array:
            return np.stack([tensors.floats(f"blk.{n}.{name}.weight", length) for n in layers])

        def head_gains(name: str) -> Array:
            return gains(name, size) if self._family == "qwen3" else np.zeros((0, 0), np.float32)

        vocabulary = self._metadata["tokenizer.ggml.tokens"]  # the reader gives only their number
        head = embedding = tensors.projection("token_embd", (vocabulary, hidden))
        if "output.weight" in tensors:
            head = tensors.projection("output", (vocabulary, hidden))
        matrices = pack_matrices(embedding, head, [layer(index) for index in layers], path)
        frequencies, scale = self._rope()
        if "rope_freqs.weight" in tensors:
            frequencies /= tensors.floats("rope_freqs.weight", size // 2)
        has_gaps = self._family == "smollm3"
        weights = Weights(
            *matrices,
            attention_norm=gains("attn_norm", hidden),
            query_norm=head_gains("attn_q_norm"),
            key_norm=head_gains("attn_k_norm"),
            mlp_norm=gains("ffn_norm", hidden),
            final_norm=tensors.floats("output_norm.weight", hidden),
            windows=np.full(len(layers), NO_WINDOW),  # llama.cpp gives these families none
            rotates=np.array([not has_gaps or (n + 1) % _SMOLLM3_WITHOUT_ROPE > 0 for n in layers]),
            rope_frequencies=frequencies,
            rope_scale=scale,
            norm_epsilon=float(self._need("attention.layer_norm_rms_epsilon")),
            heads=heads,
            kv_heads=kv_heads,
            head_size=size,
            vocabulary=vocabulary,
            is_quantised=matrices.is_quantised,
            cache_item_bytes=2,
        )
        if tensors.unused:
            raise ValueError(f"{min(tensors.unused)} has no place in the model that it describes")
        return weights

    def _is_known(self, name: str) -> bool:
        part, _, role = re.sub(r"^blk\.\d+\.", "", name).partition(".")
        if _OWN_PARTS.get(part, self._family) != self._family:
            return False
        return (role == "weight" and part in _PARTS) or (role == "bias" and part in _BIASED)

    def _rope(self) -> tuple[Array, float]:
        """Return the frequencies, and the factor on each rotated head."""
        kind, context = self._get("rope.scaling.type", "linear"), self._need("context_length")
        factor = self._get("rope.scaling.factor") or self._get("rope.scale_linear") or 1.0
        rope = {"rope_type": "default", "rope_theta": self._need("rope.freq_base", 10000.0)}
        if kind != "none" and factor != 1:
            rope |= {"rope_type": kind, "factor": factor}
        if rope["rope_type"] == "yarn":
            original = self._get("rope.scaling.original_context_length", context)
            rope["original_max_position_embeddings"], context = original, int(original * factor)
        config = LlamaConfig(
            head_dim=self._head_size(), max_position_embeddings=context, rope_parameters=rope
        )
        rotary = LlamaRotaryEmbedding(config)
        scale = rotary.attention_scaling * self._get("rope.scaling.attn_factor", 1.0)
        return rotary.inv_freq.numpy().copy(), float(scale)

    def _head_size(self) -> int:
        usual = self._need("embedding_length") // self._need("attention.head_count")
        return int(self._need("attention.key_length", usual))

    def _get(self, name: str, default: Any = None) -> Any:
        return self._metadata.get(f"{self._family}.{name}", default)

    def _need(self, name: str, default: float | None = None) -> Any:
        if not isinstance(value := self._get(name, default), int | float) or value <= 0:
            raise ValueError(f"it has no usable {self._family}.{name}")
        return value


def _in_halves(projection: Projection, head_size: int) -> Projection:
    """Reorder the outputs, so that neighbours in a head come to lie half a head apart."""
    order = np.arange(projection.outputs).reshape(-1, head_size // 2, 2).swapaxes(1, 2).ravel()
    bias = None if projection.bias is None else projection.bias[order]
    return projection._replace(read=lambda: projection.read()[order], bias=bias)
