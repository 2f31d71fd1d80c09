"""The proxy takes hints, and answers completions from the work that they began."""

import asyncio
import math
from collections.abc import AsyncGenerator
from contextlib import aclosing, nullcontext
from dataclasses import replace
from typing import NamedTuple

from ..backends.interface import Passed
from ..core import Usage, Verbatim
from ..errors import EarlyfillError
from ..speculation.speculator import Speculator
from ..text import parsed_size
from ..wire import WIRES
from ..wire.interface import AnswerPiece, Envelope, Json, Wire, WireRequest
from .channels import Channels, Match
from .clients import Clients
from .envelopes import credentials_in
from .explainer import Explainer
from .forms import Forms
from .keeper import Keeper
from .known_chats import Ending
from .tally import Kind, Tally
from .ties import Ties
from .tracker import ChatTracker, Completion
from .translation import AnswerWriter, translate

_HINT_TURNS = 1000  # reading more, at every key, would keep completions waiting
# A page may work through all the events that it has before it paints any. So after a held draft's
# first text, the rest waits a moment. In Open WebUI, a longer pause gains nothing more.
_PAINT_SECONDS, _BURST_TOKENS = 0.06, 8


class Post(NamedTuple):
    """This is what a client has sent to one of an API's routes."""

    wire: Wire
    channel: str
    body: Json
    envelope: Envelope


class Proxy:
    def __init__(self, speculator: Speculator) -> None:
        self.backend, self.settings = speculator.backend, speculator.settings
        self._relays, self._metrics = self.backend.info.relays, self.backend.metrics
        self._channels, self._forms = Channels(speculator), Forms(self.settings.max_channels)
        self.tracker = ChatTracker(speculator, self._channels, self.read_early)
        self.ties = Ties(
            self._channels, self.tracker, self.read_early, self.settings, self._metrics
        )
        self._explainer = Explainer(self.backend, self.settings.backend)
        self.keeper = Keeper(self.backend, self.settings, self.tracker)
        self.tracker.watcher = Clients(
            speculator, self.tracker, self.keeper, self.ties.chats, self.read_early
        )

    def start(self) -> None:
        self.keeper.prune()
        self.tracker.watcher.start()

    def hint(self, post: Post, data: bytes) -> None:
        """Take a hint and its bytes. One that is malformed or past a limit raises an error."""
        wire, name, body, envelope = post
        channel = self._channels.find(name, owner := wire.owner_key(body, envelope).owner)
        if channel and not channel.rate.allows():
            limit = self.settings.hints_per_second
            raise EarlyfillError("rate_limited", f"Send at most {limit} hints a second for a box.")
        if not 0 < len(turns := wire.turns(body)) <= _HINT_TURNS:
            raise EarlyfillError("bad_message", f"Send a list of 1 to {_HINT_TURNS} messages.")
        if self.settings.chosen_mode == "off" or not wire.is_safe_early(body):
            self._channels.drop(channel)
            return
        stated, body = self._forms.expected(wire, name, owner, body)
        text, before = wire.text_of(turns[-1]), channel and channel.request
        if before and before.body == wire.frame(body):
            # Only the text is new, so the history isn't read or hashed again.
            request = before.with_last_text(text)
        else:
            # Its body outlasts this text, which may be deleted at the next key.
            request = replace(
                self._read(wire, body, envelope, parsed_size(data)), body=wire.frame(body)
            )
        self._channels.hint(name, request, text, self.settings.chosen_mode).stated_form = stated

    def withdraw(self, post: Post) -> None:
        """Drop a hint. If nobody is named, that is every hint on a named channel."""
        wire, name, body, envelope = post
        caller, credentials = wire.caller(body), credentials_in(envelope)

        def is_meant(request: WireRequest) -> bool:
            if request.wire is not wire or credentials_in(request.envelope) != credentials:
                return False
            hinted = wire.caller(request.body)
            return (
                caller.items() <= hinted.items() if caller else bool(name) or "user" not in hinted
            )

        self._channels.drop_where(lambda each: each.name == name and is_meant(each.request))

    async def complete(
        self, post: Post, size: int, hang_up: asyncio.Future[None]
    ) -> AsyncGenerator[AnswerPiece]:
        """Yield the answer in pieces, or raise EarlyfillError."""
        wire, name, body, envelope = post
        arrived_at = (loop := asyncio.get_running_loop()).time()
        request = self._read(wire, body, envelope, size)
        arrival = self.ties.arrive(request) if self.settings.chosen_mode != "off" else None
        # The next message may be typed while a tool runs, and its hint must stay.
        name_of_box = "" if _is_tool_step(request) else (arrival and arrival.page) or name
        match = self._channels.take(name_of_box, request)
        self._forms.learn(request, match.channel)
        box, reader, sends = match.chat.box, None, arrival.senders.values() if arrival else ()
        completion = Completion(request, box, arrived_at)
        is_typed = bool(match.channel or (arrival and arrival.is_typed))
        self.tracker.begin(completion, (each.race for each in sends), is_typed)
        tally = self._tally(completion, match, bool(sends))
        is_chats = completion.is_compaction or not completion.is_side
        box.session.may_restore = is_chats and not completion.is_held_out
        span = None
        try:
            if arrival and arrival.page:
                arrival.page.untie()  # its chat moves on
            await self.tracker.hold(completion, hang_up)
            span = self._explainer.begin(loop.time())  # nobody is waiting for a title that is held
            async with aclosing(self._answer(tally, hang_up)) as pieces:
                async for piece in pieces:
                    completion.status, reader = piece.status, piece.reader  # only a success has one
                    yield piece
        except BaseException as error:
            tally.has_failed = isinstance(error, EarlyfillError)
            box.close()
            raise
        else:
            if completion.is_side and self._relays:
                box.close()  # nothing follows it, so its slot is free for the chat again
            else:
                self._channels.idle.give_back(match.chat, request)
        finally:
            completion.reply, usage = (reader.reply, reader.usage) if reader else (None, Usage())
            if span:
                span.first_text_at, span.ended_at = tally.first_text_at, loop.time()
                if completion.status == 200 and span.first_text_at < math.inf:
                    completion.slow_turn = self._explainer.end(
                        span, request, usage, box.work, completion.calls_tool
                    )
            if reader and reader.id:
                self._channels.holdout.remember_response(reader.id, completion.is_held_out)
            tally.close(self._metrics, self.settings.chosen_mode, completion, usage)
            self.tracker.end(completion, arrival.origin if arrival else None)
            if arrival:
                self.ties.end(arrival, request, Ending(completion.reply, has_output=bool(reader)))

    async def pass_on(self, passed: Passed) -> AsyncGenerator[AnswerPiece]:
        outcome = [("x-earlyfill", "miss")] * any(passed.path == each.path for each in WIRES)
        with self.tracker.displacing(bool(outcome)) if passed.generates else nullcontext():
            async with aclosing(self.backend.pass_on(passed)) as pieces:
                async for piece in pieces:
                    yield piece._replace(headers=(*piece.headers, *outcome))

    def read_early(self, wire: Wire, body: Json, envelope: Envelope, size: int) -> WireRequest:
        if not wire.is_safe_early(body):
            raise EarlyfillError("forbidden", "The engine would store unsent text, or act on it.")
        return self._read(wire, body, envelope, size)

    def close(self) -> None:
        self._channels.drop_where(lambda _: True)
        self._channels.idle.close()
        self.keeper.close()
        self.tracker.close()
        self.ties.chats.close()

    def _tally(self, completion: Completion, match: Match, has_page: bool) -> Tally:
        request, is_side = completion.request, completion.is_side
        holdout, channel = self._channels.holdout, match.channel
        completion.is_held_out = channel.is_held_out if channel else holdout.takes(request, is_side)
        # What was typed has turned out to be the opening of a conversation in the other group.
        is_mixed = (
            not is_side
            and holdout.settle(request, completion.is_held_out) != completion.is_held_out
        )
        if is_mixed:
            completion.is_held_out ^= True
            match.chat.box.clear()
        kind: Kind = "tool" if _is_tool_step(request) else "side" if is_side else "message"
        is_held_out, arrived_at = completion.is_held_out, completion.arrived_at
        return Tally(
            request, match, kind, is_held_out, has_page, arrived_at, self.backend.info, is_mixed
        )

    async def _answer(
        self, tally: Tally, hang_up: asyncio.Future[None]
    ) -> AsyncGenerator[AnswerPiece]:
        request, box = tally.request, tally.match.chat.box
        writer = None if self._relays else AnswerWriter(request.body, self.backend.info.model)
        async with aclosing(box.commit(request, hang_up)) as events:
            async for event in events:
                piece = event.value if isinstance(event, Verbatim) else writer and writer.add(event)
                if piece:
                    if not tally.outcome:
                        tally.begin_answer()
                    yield piece._replace(headers=(*piece.headers, ("x-earlyfill", tally.outcome)))
                    if piece.ends_first_text and box.drafted_tokens > _BURST_TOKENS:
                        await asyncio.sleep(_PAINT_SECONDS)

    def _read(self, wire: Wire, body: Json, envelope: Envelope, size: int) -> WireRequest:
        if self._relays:
            return wire.read(body, envelope, size)
        request = wire.read(body, envelope, size, with_form=False)
        return translate(request, self.backend.info, self.settings)


def _is_tool_step(request: WireRequest) -> bool:
    return request.messages[-1].role in ("tool", "function")
