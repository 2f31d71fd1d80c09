"""Loads the weights, and picks the fastest runner that gives the right logits."""

import logging
from typing import Any

import joblib
import torch
from transformers import AutoModelForCausalLM

from ...errors import SetupError, explained
from ...settings import Settings
from .checks import error_after_rollback
from .interface import Runner
from .kernel_runner import KernelRunner
from .kernels.packing import why_unsupported
from .transformers_runner import TransformersRunner

log = logging.getLogger(__name__)

_TOLERANCE = 1e-3
_TOLERANCE_IN_16_BITS = 0.1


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
