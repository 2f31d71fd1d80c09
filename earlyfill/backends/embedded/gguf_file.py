"""This module loads a GGUF file. The kernels run it if they can, and llama.cpp otherwise."""

import logging
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ...engine.runners.kernel_runner import KernelRunner
from ...engine.runners.kernels.dots import PORTABLE, usable_paths
from ...engine.runners.kernels.from_gguf import GgufWeights
from ...engine.runners.kernels.gguf_tensors import read_metadata
from ...engine.sampler import Sampler
from ...errors import SetupError, explained
from ...settings import DEFAULT_KV_BYTES, Settings
from .gguf_tokenizer import build_tokenizer, end_tokens, knows_splitting
from .source import Loaded, threads

log = logging.getLogger(__name__)


class GgufFile:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._path = settings, settings.embedded_model
        if not Path(self._path).is_file():
            raise SetupError(f"There is no file {self._path}.")
        if settings.dtype != "auto":
            raise SetupError("A GGUF file has its own types, so it doesn't go with --dtype.")
        with explained(f"Can't read {self._path} as a GGUF model"):
            self._metadata = read_metadata(self._path)
            self.tokenizer: Any = build_tokenizer(self._path)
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
        if not knows_splitting(self._metadata):
            log.warning("Text may be cut into other tokens than by llama.cpp, and harm replies")
        with explained(f"Can't load {self._path}"):
            packed = weights.pack(path)
        return Loaded(
            KernelRunner(packed, threads(settings)),
            DEFAULT_KV_BYTES if settings.kv_memory is None else settings.kv_memory,
            packed.vocabulary,
            end_tokens(self.tokenizer, self._metadata),
            self._sampler(),
            rounding="",
            shares_caches=True,
        )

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
