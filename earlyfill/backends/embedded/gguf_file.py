"""This module loads a GGUF file. The kernels run it if they can, and llama.cpp otherwise."""

import logging
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tokenizers import pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.integrations import gguf

from ...engine.runners.kernel_runner import KernelRunner
from ...engine.runners.kernels.dots import PORTABLE, usable_paths
from ...engine.runners.kernels.from_gguf import GgufWeights
from ...engine.sampler import Sampler
from ...errors import SetupError, explained
from ...settings import DEFAULT_KV_BYTES, Settings
from .source import Loaded, threads

log = logging.getLogger(__name__)

# llama.cpp splits digits off first for these. transformers doesn't know them by name.
_SPLIT_DIGITS = ("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b")
# For these, llama.cpp takes a word that is in the vocabulary as one token, whatever the merges say.
_IGNORE_MERGES = (
    *("llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "midm-2.0", "lfm2", "minicpm5"),
    *("youtu", "glm4", "glm5", "tekken", "tekken-num3", "pixtral", "inkling2"),
)
# A file names only some of the tokens that end a reply. llama.cpp knows the others by their text.
_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_END_TEXTS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"),
    *("<end_of_turn>", "<｜end▁of▁sentence｜>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"),
    "<reponame>",
)


class GgufFile:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._path = settings, settings.embedded_model
        if not Path(self._path).is_file():
            raise SetupError(f"There is no file {self._path}.")
        if settings.dtype != "auto":
            raise SetupError("A GGUF file has its own types, so it doesn't go with --dtype.")
        with explained(f"Can't read {self._path} as a GGUF model"):
            self._metadata, _ = gguf.read_gguf_metadata(self._path)
            self.tokenizer: Any = _tokenizer(self._path)
        family = self._metadata["general.architecture"]
        self.longest_context: int | None = self._metadata.get(f"{family}.context_length")

    def load(self, context_tokens: int, system_tokens: int) -> Loaded:
        weights = GgufWeights(self._path, self._metadata)
        with explained(f"Can't read {self._path} as a GGUF model"):
            obstacle = weights.why_unsupported()
        if self._settings.device not in ("auto", "cpu"):
            obstacle = f"it is to run on {self._settings.device}"
        if not find_spec("llama_cpp"):
            if obstacle:
                advice = "Install the extra earlyfill[gguf]: pip install '.[gguf]'"
                raise SetupError(f"{self._path} needs llama.cpp, since {obstacle}. {advice}")
            return self._on_kernels(weights)

        from .llama_cpp_model import LlamaCppModel

        theirs = LlamaCppModel(self._settings, self.tokenizer, self._sampler())
        if theirs.uses_gpu:
            obstacle = obstacle or "it can use a GPU"
        elif usable_paths()[0] is PORTABLE:
            obstacle = obstacle or "the kernels have no tuned path for this processor"
        if not obstacle:
            return self._on_kernels(weights)
        log.info("Running %s on llama.cpp, since %s", self._path, obstacle)
        return theirs.load(context_tokens, system_tokens)

    def _on_kernels(self, weights: GgufWeights) -> Loaded:
        settings, path = self._settings, usable_paths()[0]
        log.info(
            "Preparing the CPU kernels (%s) for %d threads; a first start compiles them",
            path.name,
            threads(settings),
        )
        with explained(f"Can't load {self._path}"):
            packed = weights.pack(path)
        return Loaded(
            KernelRunner(packed, threads(settings)),
            DEFAULT_KV_BYTES if settings.kv_memory is None else settings.kv_memory,
            packed.vocabulary,
            self._end_tokens(),
            self._sampler(),
            rounding="",
            shares_caches=True,
        )

    def _end_tokens(self) -> set[int]:
        ends = [self._metadata.get(f"tokenizer.ggml.{role}_token_id") for role in _END_ROLES]
        ends += map(self.tokenizer.backend_tokenizer.token_to_id, _END_TEXTS)
        ends.append(self.tokenizer.get_added_vocab().get("</s>"))  # in some, it is plain text
        return {token for token in ends if token is not None}

    def _sampler(self) -> Sampler:
        def given(name: str, default: Any) -> Any:
            return self._metadata.get(f"general.sampling.{name}", default)

        return Sampler(
            temperature=given("temp", 0.0),
            top_p=given("top_p", 1.0),
            top_k=max(0, given("top_k", 0)),
            min_p=given("min_p", 0.0),
            repetition_penalty=given("penalty_repeat", 1.0),
            suppressed=tuple(self._metadata.get("tokenizer.ggml.suppress_tokens", ())),
        )


def _tokenizer(path: str) -> Any:
    """Build the file's tokenizer without `AutoTokenizer`, which must know the architecture too."""
    family, vocabulary, options = gguf.get_gguf_tokenizer(path)
    backend, _ = gguf.convert_gguf_tokenizer(family, vocabulary)
    if vocabulary.get("pre_tokenizer_type") in _SPLIT_DIGITS:
        digits = pre_tokenizers.Digits(individual_digits=True)
        backend.pre_tokenizer = pre_tokenizers.Sequence([digits, backend.pre_tokenizer])
    if vocabulary.get("pre_tokenizer_type") in _IGNORE_MERGES:
        backend.model.ignore_merges = True
    return PreTrainedTokenizerFast(tokenizer_object=backend, **options)
