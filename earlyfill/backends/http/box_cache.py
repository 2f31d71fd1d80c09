"""This module knows what one box has in an engine's cache, and whether a warm-up adds to that."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from ...core import Messages, Reasoning, Request
from ...text import shared_length
from ...wire.interface import WireRequest
from ..interface import Control, PayForWarmUp, PrefillUntil, Prefix
from .call import Call
from .contents import Contents, Outline, PromptHashes, cached_chars
from .prefix import RenderedPrefix, is_short, render_prefix
from .replica import Replica
from .slots import Lease, SlotRequest

CHARS_PER_TOKEN = 4
_READING_SECONDS = 300  # a new chat may never be sent, so it leaves others alone for this long
# A warm-up that is billed must add a paste, or a history long enough for a service to cache.
_BILLED_TEXT_CHARS, _BILLED_HISTORY_CHARS = 256, 3500


class WarmTarget(NamedTuple):
    request: Request
    until: PrefillUntil
    pay: PayForWarmUp
    draft: Control | None = None  # to be sent in place of the last warm-up
    prefix: Prefix | None = None  # if that is all there is to warm


class BoxCache:
    def __init__(self, replica: Replica, lease: Lease) -> None:
        self._replica, self._lease = replica, lease
        self.warmed: Messages = ()
        self.is_closed = False  # whether `warmed` is there with its closing tokens
        self.answered: Sequence[int] = ()  # cached with its reply, while the slot is ours
        self.rendered: RenderedPrefix | None = None  # for the history that was last wanted
        self._has_thought = False  # in its last reply

    def forget(self) -> None:
        self.warmed = self.answered = ()
        self.rendered = None

    def claim(self, request: Request, prefix: Prefix | None = None, is_sent: bool = False) -> None:
        self._replica.slots.claim(self._lease, self._slot_request(request, prefix, is_sent))

    def slot_for(self, target: WarmTarget) -> int | None:
        wanted = self._slot_request(target.request, target.prefix, is_sent=False)
        return self._replica.slots.slot_for(self._lease, wanted)

    async def render(self, target: WarmTarget) -> RenderedPrefix:
        request, prefix = target.request, target.prefix
        if not prefix:  # a prefix may be cached already, and then takes nobody's slot
            self.claim(request)
        if self._goes_whole(prefix) if prefix else is_short(request):
            return RenderedPrefix(request.with_last_text(""))
        ends_in_system = bool(prefix and prefix.ends_in_system)
        return await render_prefix(self._replica, request, self.slot_for(target), ends_in_system)

    def note_early(self, request: Request) -> None:
        """An early request takes the slot's cache back to where the two differ, even if aborted."""
        if self._replica.profile.cache_per_slot:
            rendered = self.rendered
            hashes = rendered.hashes.up_to(rendered.cached_chars) if rendered else PromptHashes()
            self._note(request, Contents(Outline.of(request), hashes))

    def note_reply(self, sent: Call, control: Control) -> None:
        """The slot now holds a sent request, and as much of its reply as was written."""
        self._lease.answered_at = time.monotonic()
        self._has_thought = any(isinstance(each, Reasoning) for each in control.written)
        if self._replica.profile.cache_per_slot:
            if not control.began_early:  # it may have queued in the engine, with no slot of ours
                self.claim(sent.request, is_sent=True)
            reply = "".join(each.text for each in control.written)
            self._note(sent.request, Contents(Outline.of(sent.request), sent=sent, reply=reply))

    def new_chars(self, request: Request) -> int:
        """Return how much of the last message's text hasn't been warmed."""
        text, is_same_chat = request.last_text, self.warmed[:-1] == request.messages[:-1]
        known = shared_length(self.warmed[-1].text, text) if self.warmed and is_same_chat else 0
        return len(text) - known

    def uncached_chars(self, chat: Messages) -> int:
        return sum(len(each.text) for each in chat) - cached_chars(chat, self.warmed, self.answered)

    def is_worth_a_bill(self, target: WarmTarget) -> bool:
        """Tell whether a request that is billed would be worth anything."""
        if target.draft:
            return True
        if target.prefix and not target.prefix.is_awaited:  # nobody may be there to pay for it
            return False
        request = target.request
        if isinstance(request, WireRequest) and not request.wire.may_warm(request.body):
            return False
        if isinstance(request, WireRequest) and not request.wire.warms_last_text:
            request = request.with_last_text("")
        is_paste = self.new_chars(request) >= _BILLED_TEXT_CHARS
        chars = self.uncached_chars(request.messages)
        if (
            target.prefix
            and isinstance(request, WireRequest)
            and not (self.warmed or self.answered)
        ):
            chars += len(str(request.body.get("tools") or ""))
        return is_paste or chars >= _BILLED_HISTORY_CHARS

    def gains_from(self, target: WarmTarget) -> bool:
        """Tell whether a warm-up that is free would shorten the wait."""
        replica, chat = self._replica, target.request.messages
        if target.prefix:
            return self._lacks_prefix(target.prefix, chat)
        if len(chat) > 1 and self.warmed[:-1] != chat[:-1]:
            return True  # the history or the system prompt may have left the engine's cache
        new_chars, step = self.new_chars(target.request), replica.profile.step_chars
        if replica.info and replica.info.block_tokens > 1:
            return new_chars >= replica.info.block_tokens * CHARS_PER_TOKEN
        if target.until != "words" or not step:
            is_there = chat == self.warmed and (self.is_closed or target.until != "turn")
            return not is_there and bool(chat[-1].text.strip())
        return chat[-1].text[-1:].isspace() and new_chars >= step

    def _lacks_prefix(self, prefix: Prefix, chat: Messages) -> bool:
        if self.rendered and self.rendered.is_whole:
            return False
        if not (prefix.is_awaited or self._replica.profile.cache_per_slot):
            return self._has_thought  # no side request displaces it, but a template drops thinking
        may_be_lost = prefix.is_for_terminal and not self._replica.dialect.shows_last_use
        return may_be_lost or self.warmed != chat

    def _goes_whole(self, prefix: Prefix) -> bool:
        """A first piece would cut back whatever an earlier launch has left in the cache."""
        model = self._replica.cache_name(prefix.request)
        return prefix.is_for_terminal and not self._replica.residence.is_unloaded(model)

    def _slot_request(self, request: Request, prefix: Prefix | None, is_sent: bool) -> SlotRequest:
        replica = self._replica
        outline = Outline.of(request) if replica.profile.cache_per_slot else Outline()
        wanted = SlotRequest(replica.cache_name(request), outline, is_sent)
        is_new_chat = prefix and prefix.is_new_chat
        return wanted._replace(respects_seconds=_READING_SECONDS) if is_new_chat else wanted

    def _note(self, request: Request, contents: Contents) -> None:
        self._replica.slots.note_contents(self._replica.cache_name(request), self._lease, contents)
