"""This module loads the weights, and picks the fastest runner that agrees with transformers."""

import logging
import random
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM, DynamicCache

from ...errors import SetupError, explained
from ...settings import DEFAULT_KV_BYTES, Settings
from .interface import Chunk, Logits, Runner
from .kernel_runner import KernelRunner
from .kernels.from_transformers import pack, why_unsupported
from .recurrent_runner import RecurrentRunner
from .transformers_runner import TransformersRunner

log = logging.getLogger(__name__)

_TOLERANCE = 1e-3
_TOLERANCE_IN_16_BITS = 0.1
_WIDENED_ROWS = 1024
_CACHE_COPIES = 4  # a new batch holds its caches again, with as much padding, and needs room to run

_KEPT, _REDONE = 30, 6  # tokens; together they cross a page of the kernels' cache


def load_runner(settings: Settings, config: Any, threads: int) -> tuple[Runner[Any], Any]:
    """Return the runner and the model's generation defaults."""
    device = _device(settings.device)
    torch.set_num_threads(threads)

    obstacle = why_unsupported(config) if device.type == "cpu" else f"it runs on {device}"
    if not obstacle:
        model = _load(settings.embedded_model, settings.dtype, device)
        log.info("Preparing the CPU kernels for %d threads; a first start compiles them", threads)
        try:
            check = _Check(model, in_float32=True)
            kernels = KernelRunner(pack(model, consume=True), threads)
            if (error := check.error_of(kernels)) <= _TOLERANCE:
                return kernels, model.generation_config
            kernels.close()
            obstacle = f"the kernels' logits are off by {error:.1e}"
        except Exception as failure:  # whatever went wrong, there is another way to run
            obstacle = f"the kernels failed with {failure!r:.200}"

    log.warning("Running %s through transformers, since %s", settings.embedded_model, obstacle)
    model = _load(
        settings.embedded_model, torch_dtype(settings.dtype, config.dtype, device), device
    )
    return _through_transformers(settings.embedded_model, model), model.generation_config


def _through_transformers(name: str, model: Any) -> Runner[Any]:
    """Try each runner, the fastest first, since an unsuitable one just gives wrong logits."""
    ways: list[Callable[[Any], Runner[Any]]] = [
        TransformersRunner,
        partial(TransformersRunner, batches=False),
        RecurrentRunner,
        partial(RecurrentRunner, stepwise=True),
    ]
    tolerance = _TOLERANCE if model.dtype == torch.float32 else _TOLERANCE_IN_16_BITS
    with explained(f"Can't run {name}"):
        check = _Check(model, in_float32=False)
    # In 16 bits, a state that is not rolled back could pass for rounding.
    has_state = any(
        hasattr(each, "conv_states") for each in DynamicCache(config=model.config).layers
    )
    for make in ways[2 * has_state :]:
        with suppress(Exception):  # each architecture has its own way to reject a cache
            if check.error_of(runner := make(model)) <= tolerance:
                return runner
    raise SetupError(f"The cache of {name} can't be rolled back. Try it as a GGUF file.")


def torch_dtype(asked: str, checkpoint: torch.dtype | None, device: torch.device) -> str:
    if asked != "auto":
        return asked
    if device.type == "cpu":
        return "float32"  # torch's 16-bit arithmetic is slow there, and varies with the chunking
    # torch's own test also counts an emulation, which is many times slower than float16.
    lacks_bfloat16 = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
    return "float16" if checkpoint == torch.float16 or lacks_bfloat16 else "bfloat16"


def cache_memory(settings: Settings) -> int:
    """Return the cap on caches. Call this when the weights are loaded."""
    if settings.kv_memory is not None:
        return settings.kv_memory
    if (device := _device(settings.device)).type != "cuda":
        return DEFAULT_KV_BYTES
    torch.cuda.empty_cache()
    free: int = torch.cuda.mem_get_info(device)[0]
    return free // _CACHE_COPIES


def _load(name: str, dtype: str, device: torch.device) -> Any:
    with explained(f"Can't load the weights of {name}"):
        model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        return model.to(device)


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    with explained(f"Can't use the device {name}"):
        return torch.empty(0, device=name).device


class _Check:
    """The check types, deletes and retypes, beside a longer chunk of another conversation."""

    def __init__(self, model: Any, *, in_float32: bool) -> None:
        vocabulary = range(model.config.get_text_config().vocab_size)
        *self._tokens, self._mistyped = random.Random(0).choices(vocabulary, k=_KEPT + _REDONE + 1)
        self._expected = _reference(model, self._tokens, in_float32)

    def error_of(self, runner: Runner[Any]) -> float:
        """Return the largest error in the runner's logits, relative to the largest logit."""
        cache, tokens, expected = runner.new_cache(), self._tokens, self._expected
        runner.run([Chunk(cache, 0, tokens[:_KEPT])])
        runner.run([Chunk(cache, _KEPT, [self._mistyped] * _REDONE)])
        other = Chunk(runner.new_cache(), 0, [self._mistyped] * (_KEPT + 2 * _REDONE))
        actual, _ = runner.run([Chunk(cache, _KEPT, tokens[_KEPT:], range(_REDONE)), other])
        error = abs(actual - expected).max() / abs(expected).max()
        return float(np.nan_to_num(error, nan=np.inf))


@torch.no_grad()
def _reference(model: Any, tokens: list[int], in_float32: bool) -> Logits:
    ids = torch.tensor([tokens], device=model.device)
    with _Widening() if in_float32 else torch.no_grad():
        logits = model(input_ids=ids, use_cache=False, logits_to_keep=_REDONE).logits
    rows: Logits = logits[0, -_REDONE:].float().cpu().numpy()
    return rows


class _Widening(TorchFunctionMode):
    """This mode runs a 16-bit model in float32 a few rows at a time, without a second copy."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.linear:
            inputs, weight = args[:2]
            bias = args[2] if len(args) > 2 else None
            parts = [func(inputs.float(), rows.float()) for rows in weight.split(_WIDENED_ROWS)]
            return torch.cat(parts, dim=-1) + (0 if bias is None else bias)
        result = func(*args, **(kwargs or {}))
        return result.float() if func is torch.nn.functional.embedding else result
