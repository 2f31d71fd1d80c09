"""Start-up checks of a runner against transformers' own forward pass."""

import random
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from .interface import Chunk, Logits, Runner

_KEPT, _REDONE = 30, 6  # tokens; together they cross a page of the kernels' cache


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
