"""This module loads a GGUF file into llama.cpp, for what the kernels can't run."""

import ctypes
import logging
from collections import deque
from functools import partial
from pathlib import Path
from typing import Any

import llama_cpp as llama

from ...engine.runners.llama_check import make_exact
from ...engine.runners.llama_runner import LlamaRunner, footprint, is_recurrent
from ...engine.sampler import Sampler
from ...errors import SetupError, explained
from ...settings import DEFAULT_KV_BYTES, Settings
from .source import Loaded, threads

log = logging.getLogger(__name__)

_DEFAULT_CONVERSATIONS = 8  # of a recurrent model, each of which needs a state however short it is
_SPARE_TOKENS = 64
_SAMPLE = "It's 12,345.6 °C\n\n1. naïve 日本語\tx_y  (z)!"
_VECTORS = ("AVX", "NEON", "VSX", "VXE", "RISCV_V", "LSX")
_FAILED = "this model failed the check of its logits on this build of llama.cpp"
_ERROR_LEVEL = 4  # in ggml.h

_errors: deque[str] = deque(maxlen=4)  # llama.cpp's latest


@llama.llama_log_callback  # type: ignore[untyped-decorator]
def _note_error(level: int, text: bytes, _: object) -> None:
    if level == _ERROR_LEVEL:
        _errors.append(text.decode(errors="replace").strip())


class LlamaCppModel:
    def __init__(self, settings: Settings, tokenizer: Any, sampler: Sampler) -> None:
        self._settings, self._path = settings, settings.embedded_model
        self._tokenizer, self._sampler = tokenizer, sampler
        llama.llama_log_set(_note_error, None)
        llama.llama_backend_init()
        self.uses_gpu: bool = settings.device != "cpu" and llama.llama_supports_gpu_offload()

    def load(self, context_tokens: int, system_tokens: int) -> Loaded:
        settings, rounding = self._settings, self._why_inexact()
        model = self._load_weights(may_repack=bool(rounding))
        vocab = llama.llama_model_get_vocab(model)
        self._compare_tokenizers(vocab)
        memory = DEFAULT_KV_BYTES if settings.kv_memory is None else settings.kv_memory
        with explained(f"Can't make a cache for {self._path}. Lower --kv-memory"):
            if settings.kv_memory is None:  # llama.cpp takes it all at once
                position, state = footprint(model)
                tokens = context_tokens + system_tokens + context_tokens // 100 + _SPARE_TOKENS
                memory = min(
                    memory,
                    2 * _DEFAULT_CONVERSATIONS * state + tokens * position * (1 + bool(state)),
                )
            make = partial(LlamaRunner, model, threads(settings), memory, context_tokens)
            runner, size = make(keeps_order=not rounding), llama.llama_vocab_n_tokens(vocab)
            if not (rounding or make_exact(runner, size)):
                runner.close(keeps_model=True)
                runner, rounding = make(keeps_order=False), _FAILED
        ends = {token for token in range(size) if llama.llama_vocab_is_eog(vocab, token)}
        shares = not runner.has_checkpoints
        return Loaded(runner, memory, size, ends, self._sampler, rounding, shares, runner.tile)

    def _why_inexact(self) -> str:
        """Tell what is sure to make the rounding vary, before the weights are read."""
        if self.uses_gpu:
            return "llama.cpp picks its kernels for a GPU by the size of a pass"
        options = llama.llama_model_default_params()
        options.vocab_only = True
        has_state = is_recurrent(header := self._open(options))
        llama.llama_model_free(header)
        return "llama.cpp can't keep a recurrent or hybrid model's sums in order" * has_state

    def _load_weights(self, may_repack: bool) -> Any:
        device, options = self._settings.device, llama.llama_model_default_params()
        build = llama.llama_print_system_info().decode().strip(" |")
        log.info("llama.cpp was built with %s", build)
        if not any(each in build for each in _VECTORS):
            log.warning("This llama.cpp has no vector instructions, so it will be slow on a CPU")
        if device not in ("auto", "cpu") and not llama.llama_supports_gpu_offload():
            raise SetupError(f"Can't use the device {device}: llama.cpp was built without it.")
        options.n_gpu_layers = 0 if device == "cpu" else -1
        # A mapped file would be in memory beside the repacked weights.
        options.load_mode = llama.LLAMA_LOAD_MODE_NONE
        # Repacked weights take other kernels for every four rows, and padding a lone token to four
        # doubles its time. They also bring in AMX, whose set-up GCC 12 compiles into a crash.
        options.use_extra_bufts = may_repack and "AMX" not in build
        return self._open(options)

    def _open(self, options: Any) -> Any:
        _errors.clear()
        if not (model := llama.llama_model_load_from_file(bytes(Path(self._path)), options)):
            raise SetupError(
                f"llama.cpp can't load {self._path}: {next(iter(_errors), 'no reason')}"
            )
        return model

    def _compare_tokenizers(self, vocab: Any) -> None:
        text = _SAMPLE.encode()
        tokens = (ctypes.c_int32 * (len(text) + 1))()
        count = llama.llama_tokenize(vocab, text, len(text), tokens, len(tokens), False, False)
        if tokens[:count] != self._tokenizer.encode(_SAMPLE, add_special_tokens=False):
            log.warning(
                "Some text is cut into other tokens than by llama.cpp, which may harm replies"
            )
