"""One conversation's side of a remote engine."""

import asyncio
import hashlib
import logging
import time
from dataclasses import replace
from typing import Any

from ...core import Finish, Piece, Relayed, Request
from ...metrics import Metrics
from ...settings import Settings
from ..interface import Control, Owner, PrefillUntil, Report, Session, SessionState
from .errors import EngineError, is_busy, retry_after
from .handover import hand_over
from .replica import Replica, needs_model
from .warmer import Warmer, WarmTarget

log = logging.getLogger(__name__)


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
        self._timings: dict[str, Any] = {}  # of the running reply, also if it is then cancelled

    @property
    def state(self) -> SessionState:
        warmer = self._prefiller or self._home
        return SessionState(
            speculative_tokens=(warmer and warmer.usage.speculated) or 0,
            parallel_drafts=self._replica_for_drafts().parallel_drafts(
                warmer.lease if warmer else None
            ),
        )

    async def prefill(self, request: Request, until: PrefillUntil) -> None:
        self._want(WarmTarget(request, until))

    async def generate(self, request: Request, control: Control) -> Finish:
        if control.is_held:
            self._want(WarmTarget(request, "turn", control))
            await control.wait_for(control.submitted)
        if not control.sent_request:
            return Finish("cancelled")
        request, self._timings = control.sent_request, {"adoption": "none"}
        answering = asyncio.create_task(self._answer(request, control))
        try:
            await control.wait_for(answering)
        finally:
            answering.cancel()
        finish = answering.result() if answering.done() else Finish("cancelled")
        usage = replace(finish.usage, **self._timings)
        if warmer := self._prefiller or self._home:
            usage = warmer.usage.close_turn(request, usage, control.early_pieces > 0)
            warmer.start_over()
            warmer.answered = request.messages
        return Finish(finish.reason, usage)

    def forget_unsent(self) -> None:
        for warmer in filter(None, (self._home, self._prefiller)):
            warmer.forget_unsent()

    def close(self, erase: bool) -> None:
        for warmer in filter(None, (self._home, self._prefiller)):
            warmer.leave()

    def _replica_for_drafts(self) -> Replica:
        return self._home.replica if self._home else self._replicas[0]

    def _want(self, target: WarmTarget) -> None:
        if self._prefillers:
            self._prefiller = self._settle(self._prefiller, self._prefillers)
            self._prefiller.want(target._replace(draft=None))
            if target.draft:  # its cache would have to go through a file, unsent
                target.draft.give_up()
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
        return Warmer(replica, self._owner, self._report, self._settings, self._metrics)

    def _rank(self, replica: Replica) -> tuple[bool, bool, bytes]:
        """By rendezvous hashing, so that every replica of earlyfill tends to pick the same."""
        digest = hashlib.sha256(f"{self._owner.conversation} {replica.name}".encode()).digest()
        return replica.down, not replica.slots.has_room(), digest

    async def _answer(self, request: Request, control: Control) -> Finish:
        """While no text has gone out: try each replica, and then again after a pause."""
        untried, home, retries = list(self._replicas), self._home, 0
        while True:
            if not (home and home.replica in untried and home.sent_as_draft(control)):
                self._home = home = self._settle(self._home, untried)
            home.lease.replying = True
            try:
                return await self._answer_on(home, request, control)
            except EngineError as error:
                if error.kind != "too_long":
                    log.warning("A reply failed: %s %s %s", home.replica.name, error, error.detail)
                home.replica.note(error)
                untried.remove(home.replica)
                # An application gets the engine's own refusals, and has its own retries.
                pause = None if request.original else error.pause_before_retry(retries)
                if control.pieces or error.is_the_requests_fault or not (untried or pause):
                    raise error.for_user(has_begun=control.pieces > 0) from error
                if pause and not untried:
                    await asyncio.sleep(pause)
                    untried, retries = list(self._replicas), retries + 1
            finally:
                home.lease.replying, home.lease.seen = False, time.monotonic()

    async def _answer_on(self, home: Warmer, request: Request, control: Control) -> Finish:
        if draft := home.sent_as_draft(control):
            # A draft that had no text yet was prefilled partly before the submit, and partly after.
            prefill_ms = 0.0 if control.early_pieces else None
            self._timings = {"adoption": "whole", "queue_ms": 0.0, "prefill_ms": prefill_ms}
            await asyncio.wait([draft])
            if control.pieces or not (error := draft.exception()):
                return draft.result()
            self._metrics.extra_requests.labels("draft").inc()
            home.forget_draft(control)
            if isinstance(error, EngineError) and error.kind == "busy" and not request.original:
                raise error  # else it is asked again at once
        if request.original:  # it goes out as it would without us: at once, and whatever it asks
            home.stop()
        else:
            if not home.replica.info:
                await home.replica.connect()
            if home.replica.info and not home.replica.model:
                raise needs_model(home.replica.info)
            await home.finish_warm_up()
        home.replica.slots.assign(home.lease)
        if self._prefiller:
            await hand_over(self._prefiller, home, request)
        queue_ms = round((time.monotonic() - control.submitted.result()) * 1000, 2)
        self._timings = {"adoption": "none", "queue_ms": queue_ms}
        control.begin()

        def emit(piece: Piece) -> None:
            if isinstance(piece, Relayed) and is_busy(piece.status):
                home.replica.make_room(retry_after(dict(piece.headers)))
            control.emit(piece)

        finish = await home.replica.complete(home.call(request), emit)
        home.replica.down = False
        return finish
