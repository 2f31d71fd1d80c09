"""What all conversations share in the embedded engine."""

import asyncio
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from ...core.request import Chat
from ...engine.detokenizer import Detokenizer
from ...engine.disk_cache import DiskKVCache
from ...engine.engine import Engine
from ...engine.jobs import Generation
from ...engine.meter import Meter
from ...engine.sampler import Sampler
from ...errors import EarlyfillError
from ...predictors.logits import LogitsPredictor
from ...protocol import Status
from ..interface import Owner, Sampling
from ..output import OPEN
from .session import EmbeddedSession
from .template import Template


def _tokenizer_thread() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, thread_name_prefix="earlyfill-tokenizer")


@dataclass
class EmbeddedBackend:
    model: str
    engine: Engine
    template: Template
    forecaster: LogitsPredictor
    archive: DiskKVCache | None
    context_tokens: int
    end_tokens: Collection[int]
    temperature: float
    top_p: float
    caveats: list[str]
    cache_advice: str = "Check that nothing else is using the processor, and raise --kv-memory."
    # Two threads, so that a submit isn't tokenised behind somebody's unsent paste.
    _typing_thread: ThreadPoolExecutor = field(default_factory=_tokenizer_thread)
    _submit_thread: ThreadPoolExecutor = field(default_factory=_tokenizer_thread)
    _tenants: WeakValueDictionary[str, Meter] = field(default_factory=WeakValueDictionary)
    _users: WeakValueDictionary[str, Meter] = field(default_factory=WeakValueDictionary)

    async def is_ready(self) -> bool:
        return True

    def open(self, owner: Owner, report: Callable[[Status], None]) -> EmbeddedSession:
        tenant = self._tenants.setdefault(owner.tenant, Meter())
        user = self._users.setdefault(owner.user, Meter())
        return EmbeddedSession(self, owner.conversation, report, tenant, user)

    async def close(self) -> None:
        self.engine.shut_down()
        if self.archive:
            self.archive.close()
        self._typing_thread.shutdown()
        self._submit_thread.shutdown()

    async def encode(self, chat: Chat, prefix: str, submitted: bool) -> list[int]:
        thread = self._submit_thread if submitted else self._typing_thread
        prompt = await asyncio.wrap_future(thread.submit(self.template.encode, chat, prefix))
        if len(prompt) >= self.context_tokens:
            raise EarlyfillError(
                "too_long",
                f"This message's prompt takes {len(prompt)} tokens, and the context "
                f"holds {self.context_tokens}. Shorten it.",
            )
        return prompt

    def generation(
        self, prompt: list[int], sampling: Sampling, write: Callable[[str], None]
    ) -> Generation:
        temperature = self.temperature if sampling.temperature is None else sampling.temperature
        after = prompt[-4:] if sampling.prefix else []  # for the space before the next word
        if self.template.opens_reasoning and not sampling.prefix:
            write(OPEN)
        return Generation(
            tokens=list(prompt),
            max_tokens=min(sampling.max_tokens, self.context_tokens - len(prompt)),
            end_tokens=self.end_tokens,
            sampler=Sampler(temperature, sampling.top_p or self.top_p, sampling.seed),
            detokenizer=Detokenizer(self.template.decode, sampling.stop, after),
            write=write,
        )
