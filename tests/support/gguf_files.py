"""Tiny random models as GGUF files."""

import itertools
import json
import os
from importlib.util import find_spec

import gguf
import numpy as np
import pytest

from earlyfill import Settings
from earlyfill.backends.embedded.gguf_file import GgufFile
from earlyfill.engine.sampler import Sampler
from tests.support.models import tiny_model, tiny_tokenizer

WIDTH, HEADS, KV_HEADS, HIDDEN, VOCABULARY = 64, 4, 2, 96, 290
HEAD = WIDTH // HEADS
LLAMA_SIZES = {"hidden_size": WIDTH, "intermediate_size": HIDDEN, "initializer_range": 0.15}


def need_llama_cpp():
    if not find_spec("llama_cpp"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("earlyfill[gguf] isn't installed")


def on_llama_cpp(path, context_tokens=2048, system_tokens=20, **settings):
    """Load a file there, even if the kernels could run it."""
    need_llama_cpp()
    from earlyfill.backends.embedded.llama_cpp_model import LlamaCppModel

    settings = Settings(model=path, **settings)
    model = LlamaCppModel(settings, GgufFile(settings).tokenizer, Sampler())
    return model.load(context_tokens, system_tokens)


def save_tiny_gguf(folder, family="llama", splitter="gpt-2", unmerged="", mark="", **sampling):
    """A `llama` has the weights of `tiny_model(**LLAMA_SIZES)`."""
    if family != "llama":
        need_llama_cpp()
    writer = gguf.GGUFWriter(path := folder / f"{family}.gguf", family)
    writer.add_context_length(2048)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(2)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_layer_norm_rms_eps(1e-6)
    for name, value in sampling.items():
        writer.add_key_value(f"general.sampling.{name}", value, gguf.GGUFValueType.get_type(value))
    _add_tokenizer(writer, splitter, unmerged, mark)
    _write(writer, {"llama": _llama, "lfm2": _lfm2, "mamba": _mamba}[family](writer))
    return str(path)


def _add_tokenizer(writer, splitter, unmerged, mark=""):
    """No merge leads to the token `unmerged`, though it is in the vocabulary. `mark` is token 0."""
    tokenizer = tiny_tokenizer()
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitter)
    first, *rest = tokenizer.convert_ids_to_tokens(range(VOCABULARY))
    writer.add_token_list([mark or first, *rest])
    writer.add_token_types([gguf.TokenType.CONTROL] * 2 + [gguf.TokenType.NORMAL] * 288)
    writer.add_token_merges([" ".join(pair) for pair in merges if "".join(pair) != unmerged])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(1)
    writer.add_chat_template(tokenizer.chat_template)


def _llama(writer):
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2), {}
    for name, tensor in tiny_model(**LLAMA_SIZES).state_dict().items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, and not halves
            tensor = tensor.view(-1, 2, HEAD // 2, WIDTH).transpose(1, 2).reshape(-1, WIDTH)
        tensors[names.get_name(name, [".weight"])] = tensor.numpy()
    return tensors


def _lfm2(writer):
    """A convolution, and then attention."""
    writer.add_head_count(HEADS)
    writer.add_head_count_kv([0, KV_HEADS])
    writer.add_shortconv_l_cache(3)
    each = {
        "attn_norm": (WIDTH,),
        "ffn_norm": (WIDTH,),
        "ffn_gate": (HIDDEN, WIDTH),
        "ffn_up": (HIDDEN, WIDTH),
        "ffn_down": (WIDTH, HIDDEN),
    }
    shapes = {f"blk.{layer}.{name}": shape for layer in (0, 1) for name, shape in each.items()}
    return _random(
        shapes
        | {
            "token_embd_norm": (WIDTH,),
            "blk.0.shortconv.conv": (WIDTH, 3),
            "blk.0.shortconv.in_proj": (3 * WIDTH, WIDTH),
            "blk.0.shortconv.out_proj": (WIDTH, WIDTH),
            "blk.1.attn_q_norm": (HEAD,),
            "blk.1.attn_k_norm": (HEAD,),
            "blk.1.attn_q": (WIDTH, WIDTH),
            "blk.1.attn_k": (KV_HEADS * HEAD, WIDTH),
            "blk.1.attn_v": (KV_HEADS * HEAD, WIDTH),
            "blk.1.attn_output": (WIDTH, WIDTH),
        }
    )


def _mamba(writer):
    inner, state, rank = 2 * WIDTH, 16, 4
    writer.add_head_count(0)
    writer.add_ssm_conv_kernel(4)
    writer.add_ssm_inner_size(inner)
    writer.add_ssm_state_size(state)
    writer.add_ssm_time_step_rank(rank)
    each = {
        "attn_norm": (WIDTH,),
        "ssm_in": (2 * inner, WIDTH),
        "ssm_conv1d": (inner, 4),
        "ssm_x": (rank + 2 * state, inner),
        "ssm_dt": (inner, rank),
        "ssm_out": (WIDTH, inner),
    }
    fixed = {
        "ssm_conv1d.bias": np.zeros(inner),
        "ssm_dt.bias": np.full(inner, -2),
        "ssm_a": np.full((inner, state), -0.1),  # so that it remembers for long
        "ssm_d": np.ones(inner),
    }
    shapes = {f"blk.{layer}.{name}": shape for layer in (0, 1) for name, shape in each.items()}
    return _random(shapes | {"output_norm": (WIDTH,)}) | {
        f"blk.{layer}.{name}": tensor for layer in (0, 1) for name, tensor in fixed.items()
    }


def _random(shapes):
    rng = np.random.default_rng(0)
    shapes = shapes | dict.fromkeys(["token_embd", "output"], (VOCABULARY, WIDTH))
    return {
        f"{name}.weight": rng.normal(len(shape) == 1, 0.2, shape) for name, shape in shapes.items()
    }


def save_quantised_gguf(folder, kind, window=0):
    """A model that is wide enough for every type of weights. With a window, it is a Gemma."""
    need_llama_cpp()
    import llama_cpp

    family, width = "gemma2" if window else "llama", 256
    writer = gguf.GGUFWriter(source := folder / "wide.gguf", family)
    writer.add_context_length(2048)
    writer.add_embedding_length(width)
    writer.add_block_count(2)
    writer.add_feed_forward_length(width)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_head_count(HEADS)
    norms = ["attn_norm", "ffn_norm"]
    if window:
        writer.add_sliding_window(window)
        norms += ["post_attention_norm", "post_ffw_norm"]
    _add_tokenizer(writer, "gpt-2", "")
    matrices = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
    each = dict.fromkeys(norms, (width,)) | dict.fromkeys(matrices, (width, width))
    shapes = {f"blk.{layer}.{name}": shape for layer in (0, 1) for name, shape in each.items()}
    shapes |= {"output_norm": (width,), "token_embd": (VOCABULARY, width)}
    rng = np.random.default_rng(0)
    _write(writer, {f"{n}.weight": rng.normal(len(s) == 1, 0.1, s) for n, s in shapes.items()})
    options, path = llama_cpp.llama_model_quantize_default_params(), folder / f"{kind}.gguf"
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    assert not llama_cpp.llama_model_quantize(bytes(source), bytes(path), options)
    return str(path)


def random_blocks(rng, kind, outputs, inputs):
    """Any bytes are valid codes. Only the float16 factors need sane values."""
    kind = gguf.GGMLQuantizationType[kind]
    count, size = gguf.GGML_QUANT_SIZES[kind]
    if count == 1:
        return gguf.quantize(rng.normal(0, 0.08, (outputs, inputs)).astype(np.float32), kind)
    blocks = rng.integers(0, 256, (outputs, inputs // count, size), np.uint8)
    factors = {"Q4_1": [1, -7.5], "Q5_1": [1, -15.5], "Q4_K": [1, 7.5], "Q5_K": [1, 15.5]}
    factors = np.array(factors.get(kind.name, [1]))
    place = slice(-2, None) if kind.name == "Q6_K" else slice(2 * len(factors))
    for _ in range(2):  # the first round finds the spread that a factor of 1 gives
        spread = rng.uniform(0.8, 1.2, (*blocks.shape[:2], 1)) * factors
        blocks[..., place] = spread.astype(np.float16).view(np.uint8)
        factors = factors * 0.08 / gguf.dequantize(blocks, kind).std()
    return blocks.reshape(outputs, -1)


def save_mixed_gguf(
    folder, kinds, family="llama", unpacked=False, extra=None, split=False, **metadata
):
    """A model of the Llama family, whose matrices take the given types in turn.

    `extra` adds tensors by shape, or drops those with None. In `metadata`, `__` stands for a dot.
    """
    width, inner, size = 256, 512, 32
    writer = gguf.GGUFWriter(
        path := folder / f"{family}-{unpacked}.gguf", family, split_max_tensors=20 * split
    )
    usual = {
        "context_length": 2048,
        "embedding_length": width,
        "block_count": 4 if family == "smollm3" else 2,  # its fourth layer has no RoPE
        "feed_forward_length": inner,
        "attention__layer_norm_rms_epsilon": 1e-6,
        "attention__head_count": width // size,
        "attention__head_count_kv": KV_HEADS,
    }
    for name, value in (usual | metadata).items():
        kind = (
            gguf.GGUFValueType.get_type(value)
            if type(value) is not int
            else gguf.GGUFValueType.UINT32
        )
        writer.add_key_value(f"{family}.{name.replace('__', '.')}", value, kind)
    _add_tokenizer(writer, "gpt-2", "")
    queries = width // size * metadata.get("attention__key_length", size)
    keys = queries // (width // size) * KV_HEADS
    each = {
        **dict.fromkeys(["attn_norm.weight", "ffn_norm.weight"], (width,)),
        **dict.fromkeys(["attn_k.weight", "attn_v.weight"], (keys, width)),
        **dict.fromkeys(["ffn_gate.weight", "ffn_up.weight"], (inner, width)),
        "attn_q.weight": (queries, width),
        "attn_output.weight": (width, queries),
        "ffn_down.weight": (width, inner),
    }
    if family == "qwen3":
        each |= dict.fromkeys(["attn_q_norm.weight", "attn_k_norm.weight"], (keys // KV_HEADS,))
    else:
        each |= {"attn_q.bias": (queries,), "attn_k.bias": (keys,), "attn_v.bias": (keys,)}
    layers = range(usual["block_count"])
    shapes = {f"blk.{layer}.{name}": shape for layer in layers for name, shape in each.items()}
    shapes |= {"output_norm.weight": (width,), "token_embd.weight": (VOCABULARY, width)}
    rng, kinds = np.random.default_rng(0), itertools.cycle(kinds)
    for name, shape in (shapes | (extra or {})).items():
        if shape and len(shape) == 1:
            writer.add_tensor(name, rng.uniform(0.5, 1.5, shape).astype(np.float32))
        elif shape:
            blocks = random_blocks(rng, kind := next(kinds), *shape)
            kind = gguf.GGMLQuantizationType[kind]
            if unpacked:
                writer.add_tensor(name, gguf.dequantize(blocks, kind))
            else:
                writer.add_tensor(name, blocks, raw_dtype=kind)
    _write(writer, {})
    return str(writer.format_shard_names(path)[0])


def _write(writer, tensors):
    for name, tensor in tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(tensor, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
