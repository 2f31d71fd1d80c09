"""One conversation's side of a remote engine."""

import asyncio
import hashlib
import logging
import time

from ...core.events import Finish
from ...core.request import Request
from ...errors import EarlyfillError
from ...metrics import Metrics
from ...settings import Settings
from ..interface import Control, Emit, Owner, PrefillUntil, Report, Session, Spent
from .attempt import Attempt
from .dialects.interface import Call
from .handover import hand_over
from .http import EngineError
from .replica import Replica
from .usage import UsageTracker
from .warmer import Warmer, WarmTarget

log = logging.getLogger(__name__)

_TOO_LONG = "This message is too long for the model. Shorten it."
_FAILED = "The model's server failed. Send the message again."


class RemoteSession(Session):
    """It reports no load: a replica refuses speculation itself, when it has no slot free."""

    def __init__(
        self,
        replicas: list[Replica],
        prefillers: list[Replica],
        owner: Owner,
        report: Report,
        settings: Settings,
        metrics: Metrics,
    ) -> None:
        self._replicas, self._prefillers = replicas, prefillers
        self._owner, self._report, self._settings, self._metrics = owner, report, settings, metrics
        self._home: Warmer | None = None
        self._prefiller: Warmer | None = None  # only with --prefill-url
        self._spent_tokens = 0

    @property
    def spent(self) -> Spent:
        return Spent(self._spent_tokens)

    async def prefill(self, request: Request, until: PrefillUntil) -> None:
        self._want(WarmTarget(request, until))

    async def generate(self, request: Request, control: Control, emit: Emit) -> Finish:
        attempt = Attempt(request, control, emit)
        answering = asyncio.create_task(self._answer(attempt))
        try:
            await control.wait_for(answering)
            finish = answering.result() if answering.done() else Finish("cancelled")
        finally:
            answering.cancel()
            if attempt.draft and not attempt.draft.cancelling():
                attempt.draft.cancel()
        return self._with_usage(attempt, finish) if control.submitted.done() else finish

    def forget_unsent(self) -> None:
        for warmer in filter(None, (self._home, self._prefiller)):
            warmer.forget_unsent()

    def close(self, erase: bool) -> None:
        for warmer in filter(None, (self._home, self._prefiller)):
            warmer.leave()

    def _want(self, target: WarmTarget) -> None:
        if self._prefillers:
            self._prefiller = self._settle(self._prefiller, self._prefillers)
            self._prefiller.want(target._replace(draft=None))  # it would go through a file, unsent
        else:
            self._home = self._settle(self._home, self._replicas)
            self._home.want(target)

    def _settle(self, warmer: Warmer | None, replicas: list[Replica]) -> Warmer:
        """Stay where the cache is, unless that replica is down and another isn't."""
        if warmer and warmer.replica in replicas and not warmer.replica.down:
            return warmer
        replica = min(replicas, key=self._rank)
        if warmer and warmer.replica is replica:
            return warmer
        if warmer:
            warmer.leave()
        usage = UsageTracker(replica, self._settings.system_prompt, self._spend)
        return Warmer(replica, usage, self._address, self._report, self._metrics)

    def _rank(self, replica: Replica) -> tuple[bool, bool, bytes]:
        """By rendezvous hashing, so that every replica of earlyfill tends to pick the same."""
        digest = hashlib.sha256(f"{self._owner.conversation} {replica.name}".encode()).digest()
        return replica.down, not replica.slots.has_room(), digest

    def _address(self, model: str, request: Request) -> Call:
        header = self._settings.affinity_header
        salt = hashlib.sha256(self._owner.user.encode()).hexdigest()
        headers = {header: self._owner.conversation} if header else {}
        return Call(model, request, salt=salt, headers=headers)

    def _spend(self, tokens: int) -> None:
        self._spent_tokens += tokens

    async def _answer(self, attempt: Attempt) -> Finish:
        """After the submit, try each replica once, for as long as no text has gone out."""
        if attempt.is_held:
            self._want(WarmTarget(attempt.request, "turn", attempt))
        if not attempt.control.submitted.done():
            await asyncio.wait([attempt.control.submitted])
        untried = list(self._replicas)
        while True:
            self._home = home = self._settle(self._home, untried)
            home.lease.replying = True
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
                home.lease.replying, home.lease.seen = False, time.monotonic()

    async def _answer_on(self, home: Warmer, attempt: Attempt) -> Finish:
        if attempt.draft:
            try:
                return await attempt.draft
            except EngineError:
                if attempt.has_written:
                    raise
                attempt.draft = None  # a failed draft is never the user's problem
        if not home.replica.info:
            await home.replica.connect()
        await home.finish_warm_up()
        home.replica.slots.assign(home.lease)
        if self._prefiller:
            await hand_over(self._prefiller, home, attempt.request)
        attempt.sent = time.monotonic()
        finish = await home.replica.dialect.complete(home.call(attempt.request), attempt.receive)
        home.replica.down = False
        return finish

    def _with_usage(self, attempt: Attempt, finish: Finish) -> Finish:
        usage, request = finish.usage, attempt.request
        if warmer := self._prefiller or self._home:
            reply = request.reply_prefix.rstrip() + attempt.text
            usage = warmer.usage.close_turn(request.messages, reply, usage, attempt.was_prefilled)
            warmer.start_over()
        return Finish(finish.reason, attempt.with_timings(usage))
