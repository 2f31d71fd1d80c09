"""A session is one text box's side of a remote engine. It picks a replica, and gets the reply."""

import asyncio
import hashlib
import logging
import time
from dataclasses import replace
from typing import Any

from ...core import Finish, Request
from ...errors import EarlyfillError
from ...wire.interface import WireRequest
from ..interface import (
    Control,
    Owner,
    PayForWarmUp,
    PrefillUntil,
    Prefix,
    Report,
    Session,
    SessionState,
)
from .errors import EngineError
from .handover import hand_over
from .plan import Target
from .replica import Replica, needs_model
from .warmer import Warmer

log = logging.getLogger(__name__)


class HttpSession(Session):
    """It reports no load: a replica refuses speculation itself, when it has no slot free."""

    def __init__(
        self, replicas: list[Replica], prefillers: list[Replica], owner: Owner, report: Report
    ) -> None:
        self._replicas, self._prefillers = replicas, prefillers
        self._owner, self._report = owner, report
        self._home: Warmer | None = None
        self._prefiller: Warmer | None = None  # only with --prefill-url
        self._timings: dict[str, Any] = {}  # of the running reply, also if it is then cancelled

    @property
    def state(self) -> SessionState:
        warmer = self._prefiller or self._home
        replica = self._home.replica if self._home else self._replicas[0]
        return SessionState(
            speculative_tokens=(warmer and warmer.usage.speculated) or 0,
            parallel_drafts=max(
                1, replica.flights.room_for(self._home.lease if self._home else None)
            ),
            refusal=warmer.refusal if warmer else "",
            has_failed=bool(warmer and warmer.has_failed),
        )

    async def prefill(self, request: Request, until: PrefillUntil, pay: PayForWarmUp) -> None:
        self._want(Target(request, until, pay))

    async def warm(self, prefix: Prefix, pay: PayForWarmUp) -> None:
        self._want(Target(prefix.request.with_last_text(""), "words", pay, prefix=prefix))

    async def settled(self) -> None:
        if warmer := self._prefiller or self._home:
            await warmer.settled()

    async def generate(self, request: Request, control: Control) -> Finish:
        if control.is_held:
            self._want(Target(request, "turn", lambda _: False, control))
            await control.wait_for(control.submitted)
        if not control.sent_request:
            return Finish("cancelled")
        request, self._timings = control.sent_request, {"adoption": "none"}
        answering = asyncio.create_task(self._answer(request, control))
        try:
            await control.wait_for(answering)
        finally:
            answering.cancel()
            if self._home and control.tokens:
                self._home.note_reply(request, control)
        finish = answering.result() if answering.done() else Finish("cancelled")
        usage = replace(finish.usage, **self._timings)
        if warmer := self._prefiller or self._home:
            usage = warmer.usage.close_turn(request, usage, control.early_tokens > 0)
            warmer.start_over(was_sent=True)
        return Finish(finish.reason, usage)

    def forget_unsent(self) -> None:
        for warmer in filter(None, (self._home, self._prefiller)):
            warmer.forget_unsent()

    def close(self, erase: bool) -> None:
        for warmer in filter(None, (self._home, self._prefiller)):
            warmer.leave()

    def _want(self, target: Target) -> None:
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
        return Warmer(replica, self._owner, self._report)

    def _rank(self, replica: Replica) -> tuple[bool, bool, bytes]:
        """This is rendezvous hashing, so that every replica of earlyfill tends to pick the same."""
        digest = hashlib.sha256(f"{self._owner.conversation} {replica.name}".encode()).digest()
        return replica.down, not replica.flights.room_for(None), digest

    async def _answer(self, request: Request, control: Control) -> Finish:
        """While no text has gone out, try each replica, and then again after a pause."""
        untried, home, retries = list(self._replicas), self._home, 0
        while True:
            if not (home and home.replica in untried and control in home.drafts):
                self._home = home = self._settle(self._home, untried)
            home.replica.cache.replying.add(home.lease)
            try:
                return await self._answer_on(home, request, control)
            except EngineError as error:
                if error.kind != "too_long":
                    log.warning(
                        "A reply failed: %s %s", home.replica.name, f"{error} {error.detail}"
                    )
                home.replica.note(error)
                untried.remove(home.replica)
                pause, is_final = error.pause_before_retry(retries), error.is_the_requests_fault
                if isinstance(request, WireRequest):  # an application has its own retries
                    pause, is_final = None, error.may_have_run
                if control.has_output or is_final or not (untried or pause):
                    if error.kind == "down" and home.replica.profile.tells_address:
                        problem = f"The engine at {home.replica.dialect.client.url} {error}."
                        raise EarlyfillError("backend_error", problem) from error
                    raise error.for_user(has_begun=control.has_output) from error
                if pause and not untried:
                    await asyncio.sleep(pause)
                    untried, retries = list(self._replicas), retries + 1
            finally:
                home.replica.cache.replying.discard(home.lease)

    async def _answer_on(self, home: Warmer, request: Request, control: Control) -> Finish:
        replica, is_relayed = home.replica, isinstance(request, WireRequest)
        if draft := home.drafts.pop(control, None):
            # A draft that had no text yet was prefilled partly before the submit, and partly after.
            prefill_ms = 0.0 if control.early_tokens else None
            self._timings = {"adoption": "whole", "queue_ms": 0.0, "prefill_ms": prefill_ms}
            replica.flights.end(draft)
            await asyncio.wait([draft])
            if control.has_output or not isinstance(error := draft.exception(), EngineError):
                return draft.result()
            if error.may_have_run or (error.kind == "busy" and not is_relayed):
                raise error
            replica.metrics.extra_requests.labels("draft").inc()  # and it is asked again at once
        if not is_relayed:  # an application's request goes out whatever it asks
            if not replica.info:
                await replica.connect()
            if replica.info and not replica.model_for(request):
                raise needs_model(replica.info)
            await replica.get_ready_for_chat(request)
        held = await home.claim(request, control.work, self.may_restore)
        if self._prefiller:
            await hand_over(self._prefiller, home, request)
        queue_ms = round((time.monotonic() - control.submitted.result()) * 1000, 2)
        self._timings = {"adoption": "none", "queue_ms": queue_ms}
        control.begin()
        finish = await home.complete(home.call(request, held, control), held)
        replica.down = False
        return finish
