"""This module builds a GGUF file's tokenizer, so that it gives the tokens that llama.cpp gives."""

import json
from typing import Any

from gguf import TokenType
from tokenizers import Tokenizer, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.integrations import gguf
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

# llama.cpp splits digits off first for these. transformers doesn't know them by name.
_SPLIT_DIGITS = ("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b")
# For these, llama.cpp takes a word that is in the vocabulary as one token, whatever the merges say.
_IGNORE_MERGES = (
    *("llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "midm-2.0", "lfm2", "minicpm5"),
    *("youtu", "glm4", "glm5", "tekken", "tekken-num3", "pixtral", "inkling2"),
)
_KNOWN_SPLITS = {None, "default", "gpt-2", *_SPLIT_DIGITS, *GGUF_PRE_TOKENIZER_SPLITS}
# A file names only some of the tokens that end a reply. llama.cpp knows the others by their text.
_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_END_TEXTS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"),
    *("<end_of_turn>", "<｜end▁of▁sentence｜>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"),
    *("<reponame>", "<EOT>", "_<EOT>", "[EOT]", "<|eot|>", "<eos>", "<end_of_utterance>"),
)
_MARKS = (TokenType.CONTROL, TokenType.USER_DEFINED)


def build_tokenizer(path: str) -> Any:
    """Do without `AutoTokenizer`, which must know the architecture too."""
    family, vocabulary, options = gguf.get_gguf_tokenizer(path)
    backend, _ = gguf.convert_gguf_tokenizer(family, vocabulary)
    if vocabulary.get("tokenizer_type") == "gpt2":
        backend = _with_the_files_ids(backend, vocabulary)
    if vocabulary.get("pre_tokenizer_type") in _SPLIT_DIGITS:
        digits = pre_tokenizers.Digits(individual_digits=True)
        backend.pre_tokenizer = pre_tokenizers.Sequence([digits, backend.pre_tokenizer])
    if vocabulary.get("pre_tokenizer_type") in _IGNORE_MERGES:
        backend.model.ignore_merges = True
    return PreTrainedTokenizerFast(tokenizer_object=backend, **options)


def knows_splitting(metadata: dict[str, Any]) -> bool:
    """Tell whether the file's way of splitting text into words is one that is copied here."""
    return metadata.get("tokenizer.ggml.pre") in _KNOWN_SPLITS


def end_tokens(tokenizer: Any, metadata: dict[str, Any]) -> set[int]:
    ends = [metadata.get(f"tokenizer.ggml.{role}_token_id") for role in _END_ROLES]
    ends += map(tokenizer.backend_tokenizer.token_to_id, _END_TEXTS)
    ends.append(tokenizer.get_added_vocab().get("</s>"))  # in some, it is plain text
    return {each for each in ends if each is not None and each < metadata["tokenizer.ggml.tokens"]}


def _with_the_files_ids(backend: Any, vocabulary: dict[str, Any]) -> Any:
    """transformers respells marks that aren't ASCII, such as DeepSeek's, and adds some tokens."""
    tokens, kinds = vocabulary["tokens"], vocabulary.get("token_type") or ()
    marks = {id: kind for id, kind in enumerate(kinds) if kind in _MARKS}
    if backend.get_vocab_size() <= len(tokens) and all(
        backend.token_to_id(tokens[id]) == id for id in marks
    ):
        return backend
    parts = json.loads(backend.to_str())
    kept = {text: id for text, id in parts["model"]["vocab"].items() if id not in marks}
    parts["model"]["vocab"] = kept | {tokens[id]: id for id in marks}
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    parts["added_tokens"] = [
        {"id": id, "content": tokens[id], "special": kind == TokenType.CONTROL, **plain}
        for id, kind in marks.items()
    ]
    return Tokenizer.from_str(json.dumps(parts))
