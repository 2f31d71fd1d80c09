"""What all conversations share in front of remote engines."""

import asyncio
from contextlib import suppress
from functools import partial

from ...core import Relayed
from ...errors import EarlyfillError, SetupError
from ...metrics import Metrics
from ...settings import Settings
from ..interface import UNSTATED_CONTEXT, Backend, BackendInfo, Owner, Report
from .dialects.interface import Dialect
from .dialects.llama_server import LlamaServer
from .dialects.ollama import Ollama
from .dialects.openai import OpenAi
from .dialects.shared_cache import Sglang, Vllm
from .errors import EngineError
from .http import Http
from .replica import Replica
from .session import RemoteSession

DIALECTS: dict[str, type[Dialect]] = {
    "llama-server": LlamaServer,
    "ollama": Ollama,
    "vllm": Vllm,
    "sglang": Sglang,
    "openai": OpenAi,
}
_CHECK_SECONDS = 2
_UNDO_SECONDS = 2.5


class RemoteBackend(Backend):
    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        if not settings.backend_url:
            raise SetupError(f"Give --backend-url: the address of {settings.backend}.")
        self.settings, self.metrics = settings, metrics
        self.replicas = [self._replica(url) for url in settings.backend_url]
        self.prefillers = [self._replica(url) for url in settings.prefill_url]
        self._watching: asyncio.Task[None] | None = None

        metrics.queue_depth.labels("reply").set_function(partial(self._depth, "replying"))
        metrics.queue_depth.labels("typing").set_function(partial(self._depth, "speculating"))

    @property
    def info(self) -> BackendInfo:
        contexts = [each.info and each.info.context_tokens for each in self.replicas]
        contexts.append(self.settings.context_tokens)
        return BackendInfo(
            next((each.model for each in self.replicas if each.model), ""),
            min(filter(None, contexts), default=UNSTATED_CONTEXT),
            undo_seconds=_UNDO_SECONDS,
            bills_prefill=self.replicas[0].dialect.is_service,
            needs_seed=False,  # no draft here feeds another, and some services refuse one
            relays=True,
            caveats=self._caveats(),
            cache_advice=self.replicas[0].dialect.cache_advice,
        )

    async def is_ready(self) -> bool:
        self._start_watching()
        await self._connect_all()
        await asyncio.gather(*(replica.check() for replica in self.replicas))
        return any(each.info and not each.down for each in self.replicas)

    async def models(self) -> Relayed:
        for replica in sorted(self.replicas, key=lambda each: each.down):
            try:
                return await replica.dialect.models()
            except EngineError as error:
                replica.fail(error)
        raise EarlyfillError("backend_error", "The model's server didn't list its models.")

    def open(self, owner: Owner, report: Report) -> RemoteSession:
        self._start_watching()
        return RemoteSession(
            self.replicas, self.prefillers, owner, report, self.settings, self.metrics
        )

    async def close(self) -> None:
        if self._watching:
            self._watching.cancel()
        for replica in self.replicas + self.prefillers:
            await replica.close()

    def _caveats(self) -> list[str]:
        replica = self.replicas[0]
        caveats = [
            "Identical replies aren't promised: the engine's rounding varies with its batches.",
            "Typed control tokens stay text only if they have a well-known shape.",
            "Unsent text reaches the engine. Keep its request log off.",
        ]
        if not replica.dialect.salts_cache:
            caveats.append("Users aren't isolated: timing can tell one what another has typed.")
        if replica.dialect.cache_per_slot or replica.slots.count == 1:
            caveats.append(
                f"Speculation stops above {replica.slots.count} active users; see --backend-slots."
            )
        if self.settings.mode == "off":
            caveats.append("The mode is off. Set --mode to use early prefill.")
        return caveats

    def _depth(self, doing: str) -> int:
        everywhere = (replica.slots.leases for replica in self.replicas + self.prefillers)
        return sum(getattr(lease, doing) for leases in everywhere for lease in leases)

    def _replica(self, url: str) -> Replica:
        dialect = DIALECTS[self.settings.backend](Http(url, self.settings), self.settings)
        return Replica(dialect, self.settings)

    def _start_watching(self) -> None:
        self._watching = self._watching or asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        while True:
            await self._connect_all()
            await asyncio.sleep(_CHECK_SECONDS)

    async def _connect_all(self) -> None:
        """Costs nothing for replicas that haven't failed."""

        async def connect(replica: Replica) -> None:
            with suppress(EngineError, TimeoutError):
                await asyncio.wait_for(replica.connect(), _CHECK_SECONDS)

        await asyncio.gather(*map(connect, self.replicas + self.prefillers))
