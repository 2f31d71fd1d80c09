"""Loads a model, picks its runner, and starts the engine."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from ...errors import SetupError
from ...prompt.template import Template
from ...settings import Settings
from .backend import LocalBackend
from .engine import Engine
from .forecast import Forecaster
from .kernel_runner import KernelRunner
from .packing import why_unsupported
from .runner import Chunk, Runner
from .scheduler import PassSizes
from .transformers_runner import TransformersRunner

log = logging.getLogger(__name__)

_UNSTATED_CONTEXT = 4096


def load_backend(settings: Settings) -> LocalBackend:
    name, system = settings.model, settings.system_prompt()
    with _explained(f"Can't find the model {name}. Give a Hugging Face name or a folder"):
        config = AutoConfig.from_pretrained(name)
    with _explained(f"Can't load the tokenizer of {name}"):
        tokenizer = AutoTokenizer.from_pretrained(name)
    if not tokenizer.chat_template:
        raise SetupError(f"{name} has no chat template. Use an instruct or chat model.")
    with _explained(f"The chat template of {name} failed"):
        template = Template(tokenizer, system)
    context_tokens = _context_tokens(config, settings.context_tokens)
    if len(template.opening) + len(template.closing) + 2 > context_tokens:
        raise SetupError(f"The system prompt leaves no room in {context_tokens} tokens of context.")

    runner, defaults = _load_runner(settings, config)
    engine = Engine(runner, template.opening, PassSizes())
    engine.start()
    listed = defaults.eos_token_id
    ends = {tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])} - {None}
    return LocalBackend(
        engine,
        template,
        Forecaster(tokenizer, ends, config.get_text_config().vocab_size),
        context_tokens,
        end_tokens=ends,
        temperature=(defaults.temperature or 1.0) if defaults.do_sample else 0.0,
        top_p=defaults.top_p or 1.0,
    )


def _load_runner(settings: Settings, config: Any) -> tuple[Runner[Any], Any]:
    """The runner, and the model's generation defaults."""
    device = _device(settings.device)
    obstacle = why_unsupported(config) if device.type == "cpu" else f"it runs on {device}"
    dtype = settings.dtype
    if dtype == "auto" and obstacle and device.type == "cpu":
        dtype = "float32"  # torch's 16-bit arithmetic is slow there, and varies with the chunking
    with _explained(f"Can't load the weights of {settings.model}"):
        model: Any = AutoModelForCausalLM.from_pretrained(settings.model, dtype=dtype)
        model.to(device)

    if not obstacle:
        log.info("Preparing the CPU kernels; the first start compiles them")
        kernels = KernelRunner(model, settings.threads or torch.get_num_threads())
        kernels.run([Chunk(kernels.new_cache(), 0, [0], [0])])
        return kernels, model.generation_config

    log.info("Running %s through transformers, since %s", settings.model, obstacle)
    if settings.threads:
        torch.set_num_threads(settings.threads)
    runner = TransformersRunner(model)
    if not runner.rolls_back_correctly():
        raise SetupError(
            f"The cache of {settings.model} can't be rolled back, as happens with recurrent and "
            "hybrid models. Use a model whose layers are all attention."
        )
    return runner, model.generation_config


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    with _explained(f"Can't use the device {name}"):
        return torch.empty(0, device=name).device


def _context_tokens(config: Any, asked: int | None) -> int:
    config = config.get_text_config()
    longest: int | None = getattr(config, "max_position_embeddings", None)
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # beyond this its factors switch, voiding the cache
        longest = rope["original_max_position_embeddings"]
    if asked and longest and asked > longest:
        raise SetupError(f"--context-tokens is {asked}, but this model can take only {longest}.")
    return asked or longest or _UNSTATED_CONTEXT


@contextmanager
def _explained(problem: str) -> Iterator[None]:
    """Hubs, files and templates fail in too many ways to list. Keep the first line of the cause."""
    try:
        yield
    except Exception as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise SetupError(f"{problem}. ({cause})") from error
