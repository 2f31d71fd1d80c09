"""This module loads a model in Hugging Face's format, from a name on the hub or from a folder."""

import logging
from typing import Any

from transformers import AutoConfig, AutoTokenizer

from ...engine.runners.choice import cache_memory, load_runner
from ...engine.runners.kernel_runner import KernelRunner
from ...engine.sampler import Sampler
from ...engine.scheduler import PassSizes
from ...errors import explained
from ...settings import Settings
from .source import Loaded, threads

log = logging.getLogger(__name__)

# Settings that would change a reply, with the values at which they don't.
_UNSUPPORTED = {
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "num_beams": 1,
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "stop_strings": [],
}


class HuggingFaceModel:
    def __init__(self, settings: Settings) -> None:
        self._settings, name = settings, settings.embedded_model
        with explained(f"Can't find the model {name}. Give a Hugging Face name or a folder"):
            self._config = AutoConfig.from_pretrained(name)
        with explained(f"Can't load the tokenizer of {name}"):
            self.tokenizer: Any = AutoTokenizer.from_pretrained(name)
        text: Any = self._config.get_text_config()
        self.longest_context: int | None = getattr(text, "max_position_embeddings", None)
        rope = getattr(text, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":  # beyond this its factors switch, voiding the cache
            self.longest_context = rope["original_max_position_embeddings"]

    def load(self, context_tokens: int, system_tokens: int) -> Loaded:
        runner, defaults = load_runner(self._settings, self._config, threads(self._settings))
        listed = defaults.eos_token_id
        ends = {self.tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])}
        on_kernels = isinstance(runner, KernelRunner)
        return Loaded(
            runner,
            cache_memory(self._settings),
            self._config.get_text_config().vocab_size,
            ends - {None},
            _sampler(defaults),
            rounding="" if on_kernels else "torch picks its kernels by the size of a pass",
            shares_caches=on_kernels,
            sizes=PassSizes() if on_kernels else None,
        )


def _sampler(defaults: Any) -> Sampler:
    for name, harmless in _UNSUPPORTED.items():
        if getattr(defaults, name, None) not in (None, harmless):
            log.warning("Ignoring %s in the model's generation_config.json", name)
    return Sampler(
        temperature=(defaults.temperature or 1.0) if defaults.do_sample else 0.0,
        top_p=defaults.top_p or 1.0,
        top_k=defaults.top_k or 0,
        min_p=defaults.min_p or 0.0,
        repetition_penalty=defaults.repetition_penalty or 1.0,
        suppressed=tuple(defaults.suppress_tokens or ()),
    )
