"""Loads the weights, and picks the fastest runner whose logits agree with transformers' own."""

import logging
import random
from typing import Any

import joblib
import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM

from ...errors import SetupError, explained
from ...settings import Settings
from .interface import Chunk, Logits, Runner
from .kernel_runner import KernelRunner
from .kernels.packing import why_unsupported
from .transformers_runner import TransformersRunner

log = logging.getLogger(__name__)

_TOLERANCE = 1e-3
_TOLERANCE_IN_16_BITS = 0.1

_KEPT, _REDONE = 30, 6  # tokens; together they cross a page of the kernels' cache


def load_runner(settings: Settings, config: Any) -> tuple[Runner[Any], Any]:
    """The runner, and the model's generation defaults."""
    device = _device(settings.device)
    # joblib's count heeds a container's CPU quota and the affinity mask; torch's doesn't.
    threads = settings.threads or joblib.cpu_count(only_physical_cores=True)
    torch.set_num_threads(threads)

    obstacle = why_unsupported(config) if device.type == "cpu" else f"it runs on {device}"
    if not obstacle:
        model = _load(settings.model, settings.dtype, device)
        log.info("Preparing the CPU kernels for %d threads; a first start compiles them", threads)
        try:
            kernels = KernelRunner(model, threads)
            error = error_after_rollback(kernels, model, in_float32=True)
            if error <= _TOLERANCE:
                return kernels, model.generation_config
            kernels.close()
            obstacle = f"the kernels' logits are off by {error:.1e}"
        except Exception as failure:  # whatever went wrong, there is another way to run
            obstacle = f"the kernels failed with {failure!r:.200}"

    log.warning("Running %s through transformers, since %s", settings.model, obstacle)
    model = _load(settings.model, torch_dtype(settings.dtype, config.dtype, device), device)
    runner = TransformersRunner(model)
    if not _rolls_back(runner, model):
        raise SetupError(
            f"The cache of {settings.model} can't be rolled back, as happens with recurrent and "
            "hybrid models. Use a model whose layers are all attention."
        )
    return runner, model.generation_config


def torch_dtype(asked: str, checkpoint: torch.dtype | None, device: torch.device) -> str:
    if asked != "auto":
        return asked
    if device.type == "cpu":
        return "float32"  # torch's 16-bit arithmetic is slow there, and varies with the chunking
    lacks_bfloat16 = device.type == "cuda" and not torch.cuda.is_bf16_supported()
    return "float16" if checkpoint == torch.float16 or lacks_bfloat16 else "bfloat16"


def _rolls_back(runner: TransformersRunner, model: Any) -> bool:
    """A recurrent layer gives no error when cropped, only wrong logits. So try it."""
    tolerance = _TOLERANCE if model.dtype == torch.float32 else _TOLERANCE_IN_16_BITS
    try:
        return error_after_rollback(runner, model, in_float32=False) <= tolerance
    except Exception:  # each architecture has its own way to reject a plain cache
        return False


def _load(name: str, dtype: str, device: torch.device) -> Any:
    with explained(f"Can't load the weights of {name}"):
        model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        return model.to(device)


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    with explained(f"Can't use the device {name}"):
        return torch.empty(0, device=name).device


def error_after_rollback(runner: Runner[Any], model: Any, *, in_float32: bool) -> float:
    """Type, delete and retype. Returns the logits' largest error, relative to the largest logit."""
    vocabulary = range(model.config.get_text_config().vocab_size)
    *tokens, mistyped = random.Random(0).choices(vocabulary, k=_KEPT + _REDONE + 1)
    cache = runner.new_cache()
    runner.run([Chunk(cache, 0, tokens[:_KEPT] + [mistyped] * _REDONE)])
    (actual,) = runner.run([Chunk(cache, _KEPT, tokens[_KEPT:], range(_REDONE))])
    expected = _reference(model, tokens, in_float32)
    return float(np.nan_to_num(abs(actual - expected).max() / abs(expected).max(), nan=np.inf))


@torch.no_grad()
def _reference(model: Any, tokens: list[int], in_float32: bool) -> Logits:
    ids = torch.tensor([tokens], device=model.device)
    with _Widening() if in_float32 else torch.no_grad():
        logits = model(input_ids=ids, use_cache=False, logits_to_keep=_REDONE).logits
    rows: Logits = logits[0, -_REDONE:].float().cpu().numpy()
    return rows


class _Widening(TorchFunctionMode):
    """Runs a 16-bit model in float32, one matrix at a time instead of in a second copy."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.linear:
            args = [None if each is None else each.float() for each in args]
        result = func(*args, **(kwargs or {}))
        return result.float() if func is torch.nn.functional.embedding else result
