"""A text box works on a request before it is sent, and answers it when it is."""

import asyncio
import math
import secrets
import time
from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias, get_args

from ..backends.interface import Backend, EngineWork, Owner, Prefix
from ..core import Event, Finish, Message, Mode, Progress, Request, Role, Sampling, User, Verbatim
from ..errors import EarlyfillError
from ..predictors.interface import Predictor, Rhythm
from ..settings import Settings
from ..text import well_formed
from .budget import Budget
from .drafts import Draft, Drafts
from .load import LoopLoad
from .planner import Planner, Wanted

History: TypeAlias = Iterable[Message | Mapping[str, Any]]


class Shared(NamedTuple):
    """All boxes of one Speculator share these. None of them holds any text."""

    settings: Settings
    backend: Backend
    budget: Budget
    predictor: Predictor | None  # the host's, which replaces ours and the model's
    load: LoopLoad


class Listener:
    """A caller overrides these to take part in a box's early work."""

    async def fit(self, request: Request) -> Request:
        """Shorten a request that is too long. Only those that are worked on come here."""
        return request

    def show(self, progress: Progress) -> None:
        """The work on the unsent message has got this far."""

    def drafts_changed(self) -> None:
        """A draft has come or gone, or its start has grown."""


class TextBox:
    """A box follows what one person types, and owns all that is made from their unsent text.

    Get one from `Speculator.box`, and call its methods on the event loop's thread. Our chat, hints
    and tag build their own requests, and so call `follow` and `commit` for `update` and `submit`.
    """

    state: Any = None
    user: User | None = None

    def __init__(self, shared: Shared, owner: Owner, listener: Listener) -> None:
        settings, backend, budget, predictor, self._load = shared
        self.session = backend.open(owner, self._show)
        self._settings, self._metrics, self._listener = settings, backend.metrics, listener
        self._account, self._needs_seed = budget.open(self.session), backend.info.needs_seed
        self.drafts = Drafts(
            backend, self.session, self._account, self._show, listener.drafts_changed
        )
        self._planner = Planner(self.drafts, settings, predictor, listener.fit)
        self._rhythm, self._typed = Rhythm(), ""
        self._progress, self._is_warming = Progress(), False  # the backend's latest
        self._reply: Draft | None = None
        self._seed, self.is_closed = secrets.randbits(64), False
        self.warmed_tokens = 0  # of its last prefix
        self.first_token_at = math.inf  # of its last reply that has ended, by the loop's clock
        self.work = EngineWork()  # likewise

    def update(self, text: str, *, history: History = ()) -> None:
        """Take note of an edit, and return at once. It is ignored while a reply is running.

        Args:
            text: All that the box now holds.
            history: The earlier turns, each a `Message`, or a dict with `role` and `content`.
        """
        if text:
            self.follow(self._request(text, history), text, self._settings.chosen_mode)
        else:
            self.clear()

    async def submit(self, text: str, *, history: History = ()) -> AsyncGenerator[Any]:
        """Send a message, and yield its reply. That stops any earlier reply of this box.

        Your agent's events come as it yields them, and its exceptions as it raises them. An engine
        gives `Text`, `Reasoning` and `ToolCall`, and then a `Finish`.

        Args:
            text: The message. A draft is used only if it is for this very text and history.
            history: The earlier turns, as for `update`.

        Raises:
            EarlyfillError: The engine failed, or the agent was silent for `backend_timeout`.
        """
        async with aclosing(self.commit(self._request(text, history))) as events:
            async for event in events:
                yield event.value if isinstance(event, Verbatim) else event

    def clear(self) -> None:
        """Drop the unsent text, with all that came of it. A reply that is running goes on."""
        self._end_message()
        self.drafts.clear()
        self._account.abandon()
        if not self._is_replying:
            self.session.forget_unsent()

    def close(self, erase: bool = False) -> None:
        """Stop all work and free the cache. With `erase`, its files are deleted too."""
        if self._reply:  # at once, or it could still reach the backend after this
            self._reply.abort()
        self._reply, self.is_closed = None, True
        self.clear()
        self.drafts.close()
        self.session.close(erase)

    def follow(self, request: Request, typed: str, mode: Mode, is_sent: bool = False) -> None:
        """Start work on the request that a submit would make now. It has the `typed` text in it."""
        if typed != self._typed:
            self._rhythm.key(asyncio.get_running_loop().time(), len(typed) - len(self._typed))
        self._typed = typed
        if mode != "off" and not (self.is_closed or self._is_replying or self.declines()):
            typing = self._rhythm.typing(typed, is_sent)
            self._planner.update(
                Wanted(self._seeded(request), typing, mode), self._load.count_key()
            )

    async def warm(self, prefix: Prefix) -> None:
        """Start to cache a prefix. If a message is being typed, that is worked on again instead."""
        if (
            self._settings.chosen_mode == "off"
            or self.is_closed
            or self._is_replying
            or self.declines()
        ):
            return
        if self._planner.wanted:
            self._planner.resume()
            return
        self._is_warming = True
        with suppress(EarlyfillError):  # if it still applies, the submit hears of it
            await self.session.warm(prefix, self._account.pay_for_prefix)

    def declines(self) -> bool:
        """Tell whether an edit would be ignored, since the backend is overloaded."""
        if is_overloaded := self.session.state.is_overloaded:
            self._metrics.dropped_speculation.labels("load").inc()
        return is_overloaded

    def hold(self, sent: str) -> None:
        """Start no more work, and let the drafts for this text wait for `commit`."""
        self.drafts.keep_only(sent)
        self._end_message()

    async def commit(
        self, request: Request, cancel: asyncio.Future[None] | None = None
    ) -> AsyncGenerator[Event]:
        """Yield the reply, from its draft if there is one. It raises whatever the backend does.

        Resolving `cancel` ends it with a Finish. Closing the generator abandons it.
        """
        submitted_at, request = time.monotonic(), self._seeded(request)
        if self._reply:
            self._reply.abort()
        self.hold("")
        self._seed = secrets.randbits(64)  # so that a retry gives another reply
        self._reply = reply = await self.drafts.adopt(request, submitted_at)
        self._planner.stop()  # an edit may have come meanwhile
        if cancel:
            cancel.add_done_callback(lambda _: reply.control.cancel())
        try:
            async for event in reply.events():
                if isinstance(event, Finish):
                    event = replace(event, usage=self.drafts.account_for(reply, event.usage))
                yield event
        finally:
            reply.abort()
            self._account.time_engine(reply.control)
            self.first_token_at, self.work = reply.control.first_token_at, reply.control.work
            if self._reply is reply:
                self._reply = None  # its request may be large

    def draft_for(self, request: Request) -> Draft | None:
        """Return the draft that a commit of exactly this request would adopt."""
        request = self._seeded(request)
        return next((each for each in self.drafts.held() if each.request == request), None)

    @property
    def has_prefilled(self) -> bool:
        """Tell whether any of the next request has reached the backend's cache."""
        return bool(self._progress.prefilled_tokens or self._progress.prefilled_chars)

    @property
    def was_drafted(self) -> bool:
        """Tell whether the running reply began early. This is valid after its first event."""
        return bool(self._reply and self._reply.control.began_early)

    @property
    def drafted_tokens(self) -> int:
        """Return how many tokens the running reply had written by the submit."""
        return self._reply.control.early_tokens if self._reply else 0

    @property
    def _is_replying(self) -> bool:
        return bool(self._reply and self._reply.is_running)

    def _end_message(self) -> None:
        self._planner.stop()
        self._typed, self._progress, self._is_warming = "", Progress(), False

    def _request(self, text: str, history: History) -> Request:
        messages = [*map(_message, history), Message("user", well_formed(text))]
        system = (self.user and self.user.system) or self._settings.system_prompt
        if system and messages[0].role != "system":
            messages.insert(0, Message("system", system))
        sampling = self._settings.sampling(Sampling())
        return Request(tuple(messages), sampling, user=self.user, state=self.state)

    def _seeded(self, request: Request) -> Request:
        """All drafts of a message get one seed, so that drafting can't bend the distribution."""
        if request.sampling.seed is not None or not self._needs_seed:
            return request
        return replace(request, sampling=replace(request.sampling, seed=self._seed))

    def _show(self, progress: Progress | None = None) -> None:
        if progress and (self._planner.wanted or self._is_warming):
            self._progress = progress
        if progress and self._is_warming:
            self.warmed_tokens = progress.prefilled_tokens or 0
        if wanted := self._planner.wanted:
            progress = self.drafts.add_to(self._progress)
            # The backend also counts any context before the text, and a guessed ending after it.
            typed = len(wanted.typing.text)
            chars = (progress.prefilled_chars or 0) - len(wanted.request.last_text) + typed
            self._listener.show(replace(progress, prefilled_chars=min(max(0, chars), typed)))


def _message(turn: Message | Mapping[str, Any]) -> Message:
    match turn:
        case Message():
            return turn
        case {"role": role, "content": str(content)} if role in get_args(Role):
            return Message(role, content)
    advice = "Give each turn of history as a Message, or a dict with a role and text as content."
    raise EarlyfillError("bad_message", advice)
