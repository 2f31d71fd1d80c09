"""Takes hints, and answers completions from what they began."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from ..backends.interface import Backend
from ..core import Relayed, Request
from ..errors import EarlyfillError
from ..metrics import Metrics
from ..openai_format import Json
from ..settings import Settings
from ..speculation.shared import Shared
from .answer import Answer
from .channels import ChannelKey, Channels, Match
from .reading import messages_in, read_request, user_in
from .ties import Ties

_HINT_MESSAGES = 1000  # reading more, at every key, would keep completions waiting


class Proxy:
    def __init__(
        self, backend: Backend, settings: Settings, metrics: Metrics, shared: Shared
    ) -> None:
        self._backend, self._settings, self._metrics = backend, settings, metrics
        self.channels = Channels(backend, settings, metrics, shared)
        self.ties = Ties(self.channels, self._read_early, settings, metrics)

    def hint(self, name: str, body: Json) -> None:
        """Raises EarlyfillError if it is malformed, or past a limit."""
        self.channels.admit(ChannelKey(name, user_in(body)))
        if not 0 < len(messages_in(body)) <= _HINT_MESSAGES:
            raise EarlyfillError("bad_message", f"Send a list of 1 to {_HINT_MESSAGES} messages.")
        if self._settings.mode != "off" and not body.get("store"):
            self.channels.hint(name, self._read(body))

    def withdraw(self, name: str, body: Json) -> None:
        """Without a `user`, it is for every hint on a named channel."""
        user = user_in(body)
        self.channels.drop_where(
            lambda key: key.name == name and (key.user == user or bool(name and not user))
        )

    async def complete(
        self, name: str, body: Json, hang_up: asyncio.Future[None]
    ) -> AsyncGenerator[Relayed]:
        """The answer, in pieces that each have its head. Raises EarlyfillError if it fails."""
        arrived, request = time.monotonic(), self._read(body)
        arrival = self.ties.arrive(request, bool(body.get("stream")))
        match = self.channels.take((arrival and arrival.box) or name, request)
        if arrival:
            self.ties.begin(arrival)
        speculator, outcome = match.held.speculator, ""
        answer = Answer(body, self._backend.info.model, keeps_reply=arrival is not None)
        try:
            async with aclosing(speculator.commit(request, hang_up)) as events:
                async for event in events:
                    outcome = outcome or self._count(match, time.monotonic() - arrived)
                    if (data := answer.add(event, speculator.was_drafted)) is not None:
                        headers = answer.headers | {"x-earlyfill": outcome}
                        yield Relayed(data, answer.status, tuple(headers.items()))
        except BaseException:
            speculator.close()
            raise
        self.channels.give_back(speculator, request)
        if arrival and (reply := answer.reply()):
            self.ties.answer(arrival, reply)

    def _read(self, body: Json) -> Request:
        return read_request(body, self._backend.info, self._settings)

    def _read_early(self, body: Json) -> Request:
        if body.get("store"):
            raise EarlyfillError("forbidden", "The engine would store unsent text.")
        return self._read(body)

    def _count(self, match: Match, waited: float) -> str:
        outcome = "prefill" if match.is_prefilled else "miss"
        if match.held.speculator.was_drafted:
            outcome = "draft"
        else:
            self._metrics.misses.labels(match.difference).inc()
        self._metrics.completions.labels(outcome).inc()
        self._metrics.first_text.labels(self._settings.mode).observe(waited)
        return outcome
