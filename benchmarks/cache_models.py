"""This module writes random models whose caches differ: plain, hybrid, and with a sliding window.

They have SmolLM2's tokenizer and template, and write only the word " the".
"""

import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from huggingface_hub import hf_hub_download

from .run import SMALL_MODEL

FAMILIES = {"plain": "llama", "hybrid": "lfm2", "window": "gemma3"}
WINDOW_TOKENS, _HEAD = 512, 64


def write_model(kind: str, folder: Path, layers: int = 30, heads: int = 9, seed: int = 0) -> Path:
    """The defaults give the size of SmolLM2-135M. Two in three of a hybrid's layers convolve.

    With a seed, it writes other words, which depend on its weights and on the whole prompt.
    """
    width, kv_heads = heads * _HEAD, max(1, heads // 3)
    hidden = width * 8 // 3 // _HEAD * _HEAD
    writer = gguf.GGUFWriter(
        path := folder / f"{kind}-{layers}-{heads}-{seed}.gguf", FAMILIES[kind]
    )
    attends = [kind != "hybrid" or layer % 3 == 2 for layer in range(layers)]
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_block_count(layers)
    writer.add_context_length(32_768)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(hidden)
    writer.add_head_count(heads)
    writer.add_head_count_kv(
        [kv_heads * each for each in attends] if kind == "hybrid" else kv_heads
    )
    writer.add_key_length(_HEAD)
    writer.add_value_length(_HEAD)
    writer.add_rope_freq_base(10_000)
    writer.add_layer_norm_rms_eps(1e-5)
    each: dict[str, tuple[int, ...]] = {
        "attn_norm": (width,),
        "ffn_norm": (width,),
        "ffn_down": (width, hidden),
    }
    each |= dict.fromkeys(("ffn_gate", "ffn_up"), (hidden, width))
    attention: dict[str, tuple[int, ...]] = dict.fromkeys(("attn_q", "attn_output"), (width, width))
    attention |= dict.fromkeys(("attn_k", "attn_v"), (kv_heads * _HEAD, width))
    convolution = {
        "shortconv.conv": (width, 3),
        "shortconv.in_proj": (3 * width, width),
        "shortconv.out_proj": (width, width),
    }
    if kind != "plain":
        attention |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (_HEAD,))
    if kind == "hybrid":
        writer.add_shortconv_l_cache(3)
    if kind == "window":
        writer.add_sliding_window(WINDOW_TOKENS)
        each |= dict.fromkeys(("post_attention_norm", "post_ffw_norm"), (width,))
    words, rng = _add_tokenizer(writer), np.random.default_rng(seed)
    shapes: dict[str, tuple[int, ...]] = {"token_embd": (len(words), width)}
    shapes["token_embd_norm" if kind == "hybrid" else "output_norm"] = (width,)
    for layer, has_attention in enumerate(attends):
        parts = {**each, **(attention if has_attention else convolution)}
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in parts.items()}
    for name, shape in shapes.items():
        weights = rng.standard_normal(shape, np.float32) / (10 if seed else 100) + (len(shape) == 1)
        if name == "token_embd" and not seed:  # all point the same way, and that word the furthest
            weights[:, -1] = 8 + 8 * (np.arange(len(words)) == words.index("Ġthe"))
            weights[words.index("<|im_end|>"), -1] += 4  # the next likeliest
        is_matrix = len(shape) == 2 and shape[1] >= _HEAD
        writer.add_tensor(f"{name}.weight", weights.astype(np.float16 if is_matrix else np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _add_tokenizer(writer: gguf.GGUFWriter) -> list[str]:
    def read(name: str) -> Any:
        return json.loads(Path(hf_hub_download(SMALL_MODEL, name)).read_bytes())

    tokenizer = read("tokenizer.json")
    ids, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    words: list[str] = sorted(ids, key=ids.get)
    controls = {each["content"] for each in tokenizer["added_tokens"]}
    kinds = {False: gguf.TokenType.NORMAL, True: gguf.TokenType.CONTROL}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(words)
    writer.add_token_types([kinds[each in controls] for each in words])
    writer.add_token_merges([each if isinstance(each, str) else " ".join(each) for each in merges])
    writer.add_bos_token_id(ids["<|im_start|>"])
    writer.add_eos_token_id(ids["<|im_end|>"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(read("tokenizer_config.json")["chat_template"])
    return words
