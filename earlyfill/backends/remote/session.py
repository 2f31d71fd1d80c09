"""One conversation's side of a remote engine."""

import asyncio
import hashlib
import logging
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from ...core.request import Chat
from ...errors import EarlyfillError
from ...protocol import Stats, Status
from ..interface import Ending, Extent, Outcome, Owner, Sampling
from .attempt import Attempt
from .dialects.interface import Call, End
from .handover import hand_over
from .http import EngineError
from .replica import Replica
from .request import Request
from .usage import UsageTracker
from .warmer import Warmer, WarmTarget

if TYPE_CHECKING:
    from .backend import RemoteBackend

log = logging.getLogger(__name__)

_BYTES_PER_TOKEN = 3.5
_TOO_LONG = "This message is too long for the model. Shorten it."
_FAILED = "The model's server failed. Send the message again."


class RemoteSession:
    load, overloaded = 0.0, False  # a replica refuses speculation itself, when it has no slot free

    def __init__(
        self, backend: "RemoteBackend", owner: Owner, report: Callable[[Status], None]
    ) -> None:
        self._backend, self._owner, self._report = backend, owner, report
        self._home: Warmer | None = None
        self._prefiller: Warmer | None = None  # only with --prefill-url
        self._charged_elsewhere = 0

    @property
    def drafting_passes(self) -> int:
        return self._charged_elsewhere + (self._home.charged if self._home else 0)

    async def fits(self, chat: Chat, sampling: Sampling, *, submitted: bool) -> bool:
        """An estimate. If it is too low, the engine refuses, and more turns are left out."""
        tokens = sum(len(each.content.encode()) / _BYTES_PER_TOKEN + 5 for each in chat)
        return tokens <= sampling.room_for_prompt(self._backend.context_tokens)

    async def prefill(self, chat: Chat, extent: Extent) -> None:
        self._want(WarmTarget(chat, extent))

    async def forecast(self, chat: Chat, *, guess: bool) -> list[Ending]:
        self._want(WarmTarget(chat, "words"))
        return []  # no engine tells what it expects of a message that is still open

    async def draft(self, chat: Chat, sampling: Sampling, *, chars: int, passes: int) -> None:
        # With a prefill pool, a draft would need unsent text written to a file.
        self._want(WarmTarget(chat, "turn", None if self._backend.prefillers else sampling, passes))

    async def reply(
        self, chat: Chat, sampling: Sampling, write: Callable[[str], None], cancel: asyncio.Event
    ) -> Outcome:
        attempt = Attempt(chat, sampling, write)
        answering = asyncio.create_task(self._answer(attempt))
        cancelled = asyncio.create_task(cancel.wait())
        try:
            await asyncio.wait([answering, cancelled], return_when=asyncio.FIRST_COMPLETED)
            end = answering.result() if answering.done() else None
        finally:
            answering.cancel()
            cancelled.cancel()
            if attempt.request:
                attempt.request.abort()
        return Outcome(end.reason if end else "cancelled", self._close_accounts(attempt, end))

    def forget_unsent(self) -> None:
        for warmer in filter(None, (self._home, self._prefiller)):
            warmer.forget_unsent()

    def close(self, erase: bool) -> None:
        for warmer in filter(None, (self._home, self._prefiller)):
            warmer.leave()

    def _want(self, wish: WarmTarget) -> None:
        if self._backend.prefillers:
            self._prefiller = self._settle(self._prefiller, self._backend.prefillers)
            self._prefiller.want(wish)
        else:
            self._home = self._settle(self._home, self._backend.replicas)
            self._home.want(wish)

    def _settle(self, warmer: Warmer | None, replicas: list[Replica]) -> Warmer:
        """Stay where the cache is, unless that replica is down and another isn't."""
        if warmer and warmer.replica in replicas and not warmer.replica.down:
            return warmer
        replica = self._backend.choose(replicas, self._owner.conversation)
        if warmer and warmer.replica is replica:
            return warmer
        if warmer:
            self._charged_elsewhere += warmer.charged
            warmer.leave()

        def call(chat: Chat, sampling: Sampling) -> Call:
            return self._call(moved, chat, sampling)

        ledger = UsageTracker(replica, self._backend.system)
        moved = Warmer(replica, ledger, call, self._report, self._backend.metrics)
        return moved

    def _call(self, warmer: Warmer, chat: Chat, sampling: Sampling) -> Call:
        header = self._backend.settings.affinity_header
        return Call(
            warmer.replica.model,
            chat,
            sampling,
            slot=warmer.occupant.slot,
            salt=hashlib.sha256(self._owner.user.encode()).hexdigest(),
            headers={header: self._owner.conversation} if header else {},
        )

    async def _answer(self, attempt: Attempt) -> End:
        """Try each replica once, for as long as no text has gone out."""
        untried = list(self._backend.replicas)
        while True:
            self._home = home = self._settle(self._home, untried)
            home.occupant.replying = True
            try:
                return await self._answer_on(home, attempt)
            except EngineError as error:
                if error.is_too_long and not attempt.has_written:
                    raise EarlyfillError("too_long", _TOO_LONG) from None
                log.warning("A reply failed: %s %s %s", home.replica.name, error, error.detail)
                if not error.is_the_requests_fault:
                    home.replica.fail(error)
                untried.remove(home.replica)
                if attempt.has_written or error.is_the_requests_fault or not untried:
                    raise EarlyfillError("backend_error", _FAILED) from None
            finally:
                home.occupant.replying, home.occupant.seen = False, time.monotonic()

    async def _answer_on(self, home: Warmer, attempt: Attempt) -> End:
        if draft := home.take_draft(attempt.chat, attempt.sampling):
            attempt.drafted = len(draft.pieces)
            try:
                return await attempt.follow(draft)
            except EngineError:
                if attempt.has_written:
                    raise
                attempt.drafted = None  # a failed draft is never the user's problem
        if not home.replica.facts:
            await home.replica.connect()
        await home.finish_warm_up()
        home.replica.seat(home.occupant)
        if self._prefiller:
            await hand_over(self._prefiller, home, attempt.chat, self._call)
        attempt.sent = time.monotonic()
        call = self._call(home, attempt.chat, attempt.sampling)
        request = Request(home.replica.dialect, call)
        end = await attempt.follow(request)
        home.replica.down = False
        return end

    def _close_accounts(self, attempt: Attempt, end: End | None) -> Stats:
        if not self._home:
            return Stats()
        typist, drafted = self._prefiller or self._home, attempt.drafted or 0
        reply = attempt.sampling.prefix + attempt.text
        stats = typist.ledger.close_turn(attempt.chat, reply, end or End("stop"), drafted)
        typist.start_over()
        if stats.speculative_tokens is not None and stats.wasted_tokens is not None:
            self._backend.metrics.count_speculation(stats.speculative_tokens, stats.wasted_tokens)
        return attempt.with_timings(stats, end)
