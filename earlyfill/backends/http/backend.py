"""The backend holds what all text boxes share in front of remote engines."""

import asyncio
import logging
import secrets
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from ...core import Request
from ...errors import EarlyfillError, SetupError
from ...metrics import Metrics
from ...settings import Settings
from ...wire.interface import AnswerPiece
from ..interface import UNSTATED_CONTEXT, Backend, BackendInfo, LastUse, Owner, Passed, Report, Wish
from .archivist import Archivist
from .client import Client
from .dialect import Dialect
from .errors import EngineError
from .llama_server import LlamaServer
from .ollama import Ollama
from .passing import pass_on
from .profiles import PROFILES, EngineProfile
from .replica import Replica
from .self_hosted import SelfHosted
from .session import HttpSession
from .shared_cache import Sglang, Vllm

log = logging.getLogger(__name__)

_DIALECTS = {
    **{"llama-server": LlamaServer, "ollama": Ollama, "vllm": Vllm, "sglang": Sglang},
    "self-hosted": SelfHosted,
}
_UNSAFE = "Nothing is sent early, since --backend-options has the engine store or act on a request."
_CHECK_SECONDS = 2
_UNDO_SECONDS = 2.5


class HttpBackend(Backend):
    def __init__(
        self, settings: Settings, metrics: Metrics, profile: EngineProfile | None = None
    ) -> None:
        if not settings.backend_url:
            raise SetupError(f"Give --backend-url: the address of {settings.backend}.")
        self.settings, self.metrics = settings, metrics
        # Replicas of earlyfill that share their secrets also share each user's cache.
        known = filter(None, (settings.auth_secret, settings.api_key, settings.backend_key))
        salt_key = "\0".join(each.get_secret_value() for each in known) or secrets.token_hex()

        def replica(url: str) -> Replica:
            kind = _DIALECTS.get(settings.backend, Dialect)
            dialect = kind(Client(url, settings), settings, profile or PROFILES[settings.backend])
            return Replica(dialect, metrics, salt_key.encode())

        self.replicas = list(map(replica, settings.backend_url))
        self.prefillers = list(map(replica, settings.prefill_url))
        self._watching: asyncio.Task[None] | None = None
        if settings.chosen_mode != "off" and not self.replicas[0].has_safe_options:
            log.warning(_UNSAFE)

        engines, depth = self.replicas + self.prefillers, metrics.queue_depth.labels
        depth("reply").set_function(lambda: sum(len(each.cache.replying) for each in engines))
        depth("typing").set_function(lambda: sum(len(each.flights.running) for each in engines))

    @property
    def info(self) -> BackendInfo:
        first = self.replicas[0]
        contexts = [each.info and each.info.context_tokens for each in self.replicas]
        contexts.append(self.settings.context_tokens)
        return BackendInfo(
            next((each.model for each in self.replicas if each.model), ""),
            min(filter(None, contexts), default=UNSTATED_CONTEXT),
            undo_seconds=_UNDO_SECONDS,
            needs_seed=False,  # no draft here feeds another, and some services refuse one
            relays=True,
            bills=first.profile.bills,
            has_one_slot=first.cache.has_slots and first.cache.slots == 1,
            takes_guesses=not (first.profile.bills or first.profile.drops_aborted),
            has_reused=not first.profile.bills or any(each.has_reused for each in self.replicas),
            has_slots=first.cache.has_slots,
            saves_files=first.uses_files and first.files.has_folder is not False,
            lacks_slot_folder=first.files.has_folder is False,
            salts_cache=first.profile.salts_cache,
            shares_text=self._shares_text(first),
            caveats=self._caveats(),
            cache_advice=first.profile.cache_advice,
        )

    async def is_ready(self) -> bool:
        self._start_watching()
        await self._connect_all()
        await asyncio.gather(*(replica.check() for replica in self.replicas))
        return any(each.info and not each.down for each in self.replicas)

    async def pass_on(self, passed: Passed) -> AsyncGenerator[AnswerPiece]:
        """The first replica that is up gets it, so that a later one finds what it has stored."""
        for replica in sorted(self.replicas, key=lambda each: each.down):
            try:
                async with aclosing(pass_on(replica, passed)) as pieces:
                    async for piece in pieces:
                        yield piece
            except EngineError as error:
                if error.may_have_run:
                    raise error.for_user() from error
                replica.fail(error)
            else:
                return
        raise EarlyfillError("backend_error", "The model's server can't be reached.")

    def open(self, owner: Owner, report: Report) -> HttpSession:
        self._start_watching()
        return HttpSession(self.replicas, self.prefillers, owner, report)

    async def close(self) -> None:
        if self._watching:
            self._watching.cancel()
        for replica in self.replicas + self.prefillers:
            await replica.close()

    async def unload(self, model: str) -> None:
        for replica in self.replicas:
            try:
                await replica.dialect.unload(model or replica.model)
            except EngineError as error:
                raise error.for_user() from error
            await replica.look_at(Request.asking("", model=model), must_be_fresh=True)

    async def last_use(self, request: Request) -> LastUse:
        engine = await self.replicas[0].look_at(request, must_be_fresh=True)
        model, is_unloaded = engine.model, engine.cache.is_unloaded(engine.model.name)
        return LastUse("" if is_unloaded else model.last_use, not model.is_foreign)

    async def save(self, wish: Wish) -> bool:
        """Only a replica that has the prompt can save it."""
        archivists = (Archivist(each, wish.prefix.request) for each in self.replicas)
        return any([await each.save(wish) for each in archivists])

    def _shares_text(self, replica: Replica) -> bool:
        """A service caches only long prefixes, so one message makes no difference there."""
        if replica.profile.cache_per_slot:
            return replica.cache.slots > 1 and not replica.dialect.names_slots
        return (
            replica.profile.salts_cache and self.settings.needs_token
        )  # a user's chats share a salt

    def _caveats(self) -> list[str]:
        replica = self.replicas[0]
        caveats = [
            "Identical replies aren't promised: the engine's rounding varies with its batches.",
            "Typed control tokens stay text only if they have a well-known shape.",
            "Unsent text reaches the engine. Keep its request log off.",
        ]
        if not replica.profile.salts_cache:
            caveats.append("Users aren't isolated: timing can tell one what another has typed.")
        if replica.profile.cache_per_slot or replica.cache.slots == 1:
            caveats.append(
                f"Only {replica.cache.slots} users at once get speculation; see --backend-slots."
            )
        if self.settings.chosen_mode == "off":
            caveats.append("The mode is off. Set --mode to use early prefill.")
        return caveats + [_UNSAFE] * (not replica.has_safe_options)

    def _start_watching(self) -> None:
        self._watching = self._watching or asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        while True:
            await self._connect_all()
            await asyncio.sleep(_CHECK_SECONDS)

    async def _connect_all(self) -> None:
        """This costs nothing for replicas that haven't failed."""

        async def connect(replica: Replica) -> None:
            with suppress(EngineError, TimeoutError):
                await asyncio.wait_for(replica.connect(), _CHECK_SECONDS)

        await asyncio.gather(*map(connect, self.replicas + self.prefillers))
