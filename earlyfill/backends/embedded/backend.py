"""The embedded backend: loads a model and its tokenizer, and starts the engine."""

import asyncio
import logging
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from transformers import AutoConfig, AutoTokenizer

from ...core import Request
from ...engine.disk_cache import DiskKVCache
from ...engine.engine import Engine
from ...engine.memory import longest_that_fits
from ...engine.runners.choice import load_runner
from ...engine.runners.kernel_runner import KernelRunner
from ...engine.scheduler import PassSizes
from ...engine.sequence import Meter
from ...errors import SetupError, explained
from ...metrics import Metrics
from ...predictors.logits import LogitsPredictor
from ...settings import Settings
from ...text import read_text
from ..interface import MOST_PARALLEL_DRAFTS, Backend, BackendInfo, Owner, Report
from .dated_prefix import follow_date
from .model import Model
from .session import EmbeddedSession
from .template import Template

log = logging.getLogger(__name__)

_UNSTATED_CONTEXT = 4096
_ROUNDING = "Identical replies aren't promised: through transformers, rounding varies with chunks."
_CACHE_ADVICE = "Check that nothing else is using the processor, and raise --kv-memory."


class EmbeddedBackend(Backend):
    def __init__(self, model: Model, info: BackendInfo) -> None:
        self.model, self._info = model, info
        self._tenants: WeakValueDictionary[str, Meter] = WeakValueDictionary()
        self._users: WeakValueDictionary[str, Meter] = WeakValueDictionary()
        self._following_date: asyncio.Task[None] | None = None

    @property
    def info(self) -> BackendInfo:
        return self._info

    def open(self, owner: Owner, report: Report) -> EmbeddedSession:
        self._follow_date()  # a mounted app has no start-up of its own
        tenant = self._tenants.setdefault(owner.tenant, Meter())
        user = self._users.setdefault(owner.user, Meter())
        return EmbeddedSession(self.model, owner, report, tenant, user)

    async def is_ready(self) -> bool:
        self._follow_date()
        return True

    def expire(self) -> None:
        if self.model.disk_cache:
            self.model.disk_cache.expire()

    async def close(self) -> None:
        if self._following_date:
            self._following_date.cancel()
        self.model.close()

    def _follow_date(self) -> None:
        template, engine = self.model.template, self.model.engine
        if template.is_dated and not self._following_date:
            self._following_date = asyncio.create_task(follow_date(template, engine))


def load_backend(settings: Settings, metrics: Metrics) -> EmbeddedBackend:
    name, system = settings.model, settings.system_prompt
    with explained(f"Can't find the model {name}. Give a Hugging Face name or a folder"):
        config = AutoConfig.from_pretrained(name)
    with explained(f"Can't load the tokenizer of {name}"):
        tokenizer = AutoTokenizer.from_pretrained(name)
    if given := settings.chat_template:
        tokenizer.chat_template = given if "{{" in given else read_text(Path(given))
    if not tokenizer.chat_template:
        raise SetupError(f"{name} has no chat template. Use a chat model, or give --chat-template.")
    with explained(f"The chat template of {name} failed"):
        template = Template(tokenizer, system)
        if settings.uses_prefixes:
            template.encode(Request.asking("a", system).messages, prefix="b")
    context_tokens = _context_tokens(config, settings.context_tokens)
    shortest = len(template.system_prefix) + len(template.turn_suffix) + 2
    if shortest > context_tokens:
        raise SetupError(f"The system prompt leaves no room in {context_tokens} tokens of context.")

    runner, defaults = load_runner(settings, config)
    fitting = longest_that_fits(
        runner, len(template.system_prefix), settings.kv_memory, context_tokens
    )
    if fitting < shortest:
        raise SetupError("--kv-memory has no room for the system prompt and one message. Raise it.")
    if fitting < context_tokens:
        log.warning("--kv-memory limits a conversation to %d tokens", fitting)
    disk_cache = None
    if folder := settings.cache_dir:
        disk_cache = DiskKVCache(
            folder, settings.cache_dir_size, settings.retention_seconds, runner, metrics
        )
    on_kernels = isinstance(runner, KernelRunner)
    sizes = PassSizes() if on_kernels else PassSizes(tile=1)
    engine = Engine(runner, template.system_prefix, sizes, settings.kv_memory, metrics)
    engine.start()
    listed = defaults.eos_token_id
    ends = {tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])} - {None}
    model = Model(
        engine,
        template,
        LogitsPredictor(tokenizer, ends, config.get_text_config().vocab_size),
        disk_cache,
        context_tokens=fitting,
        end_tokens=ends,
        temperature=(defaults.temperature or 1.0) if defaults.do_sample else 0.0,
        top_p=defaults.top_p or 1.0,
        guess_endings=settings.guess_endings,
        parallel_drafts=MOST_PARALLEL_DRAFTS if on_kernels else 1,  # else no pass is shared
    )
    caveats = [] if on_kernels else [_ROUNDING]
    info = BackendInfo(name, fitting, can_pause=True, caveats=caveats, cache_advice=_CACHE_ADVICE)
    return EmbeddedBackend(model, info)


def _context_tokens(config: Any, asked: int | None) -> int:
    config = config.get_text_config()
    longest: int | None = getattr(config, "max_position_embeddings", None)
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # beyond this its factors switch, voiding the cache
        longest = rope["original_max_position_embeddings"]
    if asked and longest and asked > longest:
        raise SetupError(f"--context-tokens is {asked}, but this model can take only {longest}.")
    return asked or longest or _UNSTATED_CONTEXT
