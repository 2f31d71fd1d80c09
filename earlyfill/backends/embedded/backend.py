"""The embedded backend loads a model and its tokenizer, and starts the engine."""

import asyncio
import ctypes
import logging
import math
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from ...core import Request
from ...engine.calibration import measure_pass_sizes
from ...engine.disk_cache import DiskKVCache
from ...engine.engine import Engine
from ...engine.memory import longest_that_fits
from ...engine.runners.interface import ExportingRunner, Runner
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
from .source import Source
from .template import Template

log = logging.getLogger(__name__)

_UNSTATED_CONTEXT = 4096
_OMP_PAUSE_SOFT = 1  # in omp.h
_CACHE_ADVICE = "Check that nothing else is using the processor, and raise --kv-memory."


class EmbeddedBackend(Backend):
    def __init__(self, model: Model, info: BackendInfo, metrics: Metrics) -> None:
        self.model, self._info, self.metrics = model, info, metrics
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
    source = _open(settings)
    template = _template(settings, source.tokenizer)
    context_tokens = _context_tokens(source.longest_context, settings.context_tokens)
    system_tokens = len(template.system_prefix)
    shortest = system_tokens + len(template.turn_suffix) + 2
    if shortest > context_tokens:
        raise SetupError(f"The system prompt leaves no room in {context_tokens} tokens of context.")

    loaded = source.load(context_tokens, system_tokens)
    runner = loaded.runner
    fitting = longest_that_fits(runner, system_tokens, loaded.memory, context_tokens)
    if fitting < shortest:
        raise SetupError("--kv-memory has no room for the system prompt and one message. Raise it.")
    if fitting < context_tokens:
        log.warning("--kv-memory limits a conversation to %d tokens", fitting)
    disk_cache = _disk_cache(settings, runner, metrics)
    sizes = loaded.sizes or replace(measure_pass_sizes(runner, fitting), tile=loaded.tile)
    log.debug("Passes have %s", sizes)
    engine = Engine(runner, template.system_prefix, sizes, loaded.memory, metrics)
    _end_openmp_workers()
    engine.start()
    # Further endings are worth drafting only if their rows cost next to nothing.
    has_branches = loaded.shares_caches and sizes.guesses_are_cheap
    model = Model(
        engine,
        template,
        LogitsPredictor(source.tokenizer, loaded.end_tokens, loaded.vocabulary),
        disk_cache,
        context_tokens=fitting,
        end_tokens=loaded.end_tokens,
        vocabulary=loaded.vocabulary,
        sampler=loaded.sampler,
        guess_endings=settings.guess_endings,
        parallel_drafts=MOST_PARALLEL_DRAFTS if has_branches else 1,
    )
    caveats = [f"Identical replies aren't promised: {loaded.rounding}."] * bool(loaded.rounding)
    for caveat in caveats:
        log.warning("%s", caveat)
    info = BackendInfo(
        settings.embedded_model,
        fitting,
        "passes",
        math.inf,
        caveats=caveats,
        cache_advice=_CACHE_ADVICE,
    )
    return EmbeddedBackend(model, info, metrics)


def _open(settings: Settings) -> Source:
    """Each format brings in its own libraries."""
    name = settings.embedded_model
    if not (name.lower().endswith(".gguf") or os.path.isfile(name)):  # noqa: PTH113
        from .hugging_face import HuggingFaceModel

        return HuggingFaceModel(settings)
    from .gguf_file import GgufFile

    return GgufFile(settings)


def _end_openmp_workers() -> None:
    """End the workers that this thread has started, as the engine's thread gets its own.

    With more workers than cores, GNU OpenMP sleeps at every barrier, which doubles a token's time.
    """
    with suppress(OSError, AttributeError):  # another OpenMP, or an old one
        ctypes.CDLL("libgomp.so.1").omp_pause_resource_all(_OMP_PAUSE_SOFT)


def _template(settings: Settings, tokenizer: Any) -> Template:
    name, system = settings.embedded_model, settings.system_prompt
    if given := settings.chat_template:
        tokenizer.chat_template = given if "{{" in given else read_text(Path(given))
    if not tokenizer.chat_template:
        raise SetupError(f"{name} has no chat template. Use a chat model, or give --chat-template.")
    with explained(f"The chat template of {name} failed"):
        template = Template(tokenizer, system)
        if settings.uses_prefixes:
            template.encode(Request.asking("a", system).messages, prefix="b")
    return template


def _context_tokens(longest: int | None, asked: int | None) -> int:
    if asked and longest and asked > longest:
        raise SetupError(f"--context-tokens is {asked}, but this model can take only {longest}.")
    return asked or longest or _UNSTATED_CONTEXT


def _disk_cache(settings: Settings, runner: Runner[Any], metrics: Metrics) -> DiskKVCache | None:
    if not (folder := settings.cache_dir):
        return None
    if not isinstance(runner, ExportingRunner):
        raise SetupError("--cache-dir doesn't work on llama.cpp, or with a recurrent model.")
    return DiskKVCache(folder, settings.cache_dir_size, settings.retention_seconds, runner, metrics)
