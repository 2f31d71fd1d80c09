"""An archivist decides when a replica's slot files are saved or restored, and notes the effect."""

import asyncio
import logging
import math
import time
from contextlib import suppress
from dataclasses import replace
from urllib.parse import urlsplit

from ...core import Message, Request
from ...wire.interface import WireRequest
from ..fingerprint import Fingerprint
from ..interface import QUIET_SECONDS, SLOT_FOLDER_ADVICE, EngineWork, Prefix, Wish
from ..slot_records import SlotRecord
from .cache import CHARS_PER_TOKEN, LONG_CHARS
from .call import Call
from .held import Early, Held, Lease
from .llama_process import lacks_ram_cache
from .llama_server import LlamaServer
from .llama_slots import LlamaSlots
from .plan import SHORT_CHARS
from .replica import Replica
from .slot_files import FAULTS, Saving

log = logging.getLogger(__name__)

_MOST_UNCACHED = 4 * LONG_CHARS  # a save computes no more than this, such as a rewritten reply
_LAST_TRIES, _LAST_PAUSE = 20, 0.1
_RECENT_SECONDS = 3600  # after that, even a small change to a prefix is worth a new file


class Archivist:
    def __init__(self, replica: Replica, request: Request) -> None:
        self._replica, self._cache, self._files = replica, replica.cache, replica.files
        self._call = Call(replica.model_for(request), request, is_unsent=True)
        self._model = self._cache.model(replica.cache_name(request))
        dialect = replica.dialect
        self._is_early_build = isinstance(dialect, LlamaServer) and dialect.is_early_build
        self._slots = LlamaSlots(dialect.client, self._call.model, self._is_early_build)

    @property
    def applies(self) -> bool:
        """A file says nothing of the adapters that a request has chosen."""
        request = self._call.request
        is_plain = isinstance(request, WireRequest) and not {"lora", "id_slot"} & {*request.body}
        return is_plain and self._replica.uses_files

    async def before_message(self, wanted: Fingerprint, lease: Lease, work: EngineWork) -> None:
        """A message is a sign of someone too, however quickly it has come."""
        cache, model = self._cache, self._model
        if not self.applies or self._files.has_folder is False:
            return
        await self._files.settled()
        with suppress(*FAULTS):
            if self._files.nearest(model, wanted, 0):
                await self._replica.notice_restart(model)
            slot = cache.slot_for(model, lease, wanted, time.monotonic(), "sent")
            if slot is None:
                return
            is_restored = await self.restore(wanted, lease, slot, is_sent=True)
            is_alone = cache.replying <= {lease} and not self._replica.flights.running
            is_cold = model.is_known and self._most_shared(wanted) < LONG_CHARS
            if is_alone and (is_cold or is_restored):
                await self._leave_checkpoints(wanted, lease, slot, work)

    async def restore(self, wanted: Fingerprint, lease: Lease, slot: int, is_sent: bool) -> bool:
        """Restore the file that has most of this prompt, unless the engine may have more of it."""

        def candidates() -> list[SlotRecord]:
            nearest = self._files.nearest(self._model, wanted, self._most_shared(wanted))
            return [each for each in nearest if self._is_lacking(each, wanted, is_sent)]

        async def step() -> bool:
            await self._replica.look_at(self._call.request, must_be_fresh=True)
            with suppress(*FAULTS), self._replica.using(self._call):
                weights = await self._slots.weights()
                if file := next((each for each in candidates() if each.weights == weights), None):
                    return await self._restore(file, lease, slot)
            return False

        return self.applies and bool(candidates()) and await self._files.run(step())

    async def save(self, wish: Wish) -> bool:
        """Return False if it should be tried again later."""
        files, prefix = self._files, wish.prefix
        wanted = prefix.fingerprint()
        if (
            not (self.applies and files.may_save)
            or files.has_folder is False
            or wanted.chars < LONG_CHARS
        ):
            return True
        if not (wish.is_last or self._is_quiet(max(self._model.used_at, self._cache.wanted_at))):
            return False
        with suppress(*FAULTS):
            is_loaded = await self._replica.dialect.process(self._call.model) is not None
            if not (is_loaded and await self._has_folder(wanted)):
                return True
            if self._has_file(wish, wanted, await self._slots.weights()):
                return True
            await self._replica.look_at(prefix.request, must_be_fresh=True)
            if (tail := self._tail_after(wanted, wish)) is None:
                return False
            if tail > LONG_CHARS and not await self._can_copy_to_ram():
                return False  # the chat would be lost
            if not (rendered := await self._replica.render(prefix.request, prefix.ends_in_system)):
                return True
            tokens = await self._slots.tokens_of(rendered)
            if not await self._may_begin(wish):
                return False
            await files.run(
                self._save(
                    Saving(
                        wish.kind,
                        wish.name,
                        wanted,
                        tokens,
                        tail > LONG_CHARS,
                        self._seconds_for(wanted),
                    )
                )
            )
            return not files.is_wanted
        return True

    async def _can_copy_to_ram(self) -> bool:
        traits, port = self._model.traits, urlsplit(self._replica.dialect.client.url).port
        is_on = (
            traits and traits.keeps_displaced and not await asyncio.to_thread(lacks_ram_cache, port)
        )
        return bool(is_on) and not self._is_early_build

    async def _has_folder(self, prefix: Fingerprint) -> bool:
        if self._files.has_folder is None:
            self._files.has_folder = await self._slots.has_folder()
            if not self._files.has_folder:
                log.info(SLOT_FOLDER_ADVICE.format(prefix.start_chars // CHARS_PER_TOKEN))
        return self._files.has_folder

    def _is_lacking(self, file: SlotRecord, wanted: Fingerprint, is_sent: bool) -> bool:
        """A restored start would hide a longer prompt that the engine has in RAM."""
        model = self._model
        if model.is_known or (model.process and file.process != model.process):
            return True
        return not is_sent and wanted.chars_beyond(file.prompt) < SHORT_CHARS

    async def _may_begin(self, wish: Wish) -> bool:
        """A program that has just ended may have left a request that is still running."""
        for _ in range(_LAST_TRIES if wish.is_last else 1):
            is_busy = any((await self._slots.busy()).values())
            if not is_busy and self._is_quiet(-math.inf if wish.is_last else self._cache.wanted_at):
                return True
            await asyncio.sleep(_LAST_PAUSE * wish.is_last)
        return False

    def _is_quiet(self, since: float) -> bool:
        cache, model = self._cache, self._model
        is_idle = not (cache.replying or model.in_flight or self._files.is_busy)
        return is_idle and time.monotonic() - since >= QUIET_SECONDS

    def _has_file(self, wish: Wish, wanted: Fingerprint, weights: str) -> bool:
        """A file may take gigabytes, so a small change doesn't write it again at once."""
        for file in self._files.of(self._model):
            added, dropped = wanted.chars_beyond(file.prompt), file.prompt.chars_beyond(wanted)
            is_recent = time.time() - file.saved_at < _RECENT_SECONDS
            if file.kind == "chat":
                slack = 0 if wish.is_last else max(LONG_CHARS, wanted.chars // 4)
            else:  # what is dropped may have proved to be one user's own
                slack = LONG_CHARS * (is_recent and not wish.prefix.ends_in_system)
            if file.is_changed:
                continue
            is_near = max(added, dropped) <= slack * (file.name == wish.name)
            if is_near and (file.kind, file.weights) == (wish.kind, weights):
                return True
        return False

    def _tail_after(self, wanted: Fingerprint, wish: Wish) -> int | None:
        """Return the most that the engine has after this prompt, or None if it lacks the prompt."""
        model, most = self._model, min(_MOST_UNCACHED, wanted.chars // 2)
        may_fetch = self._cache.slots > 1 or (model.traits and model.traits.keeps_displaced)
        cached = [*model.slots.values(), *(model.displaced if may_fetch else ())]
        holders = [each for each in cached if wanted.chars_beyond(each.prompt) <= most]
        if wish.kind == "prefix" and not wish.is_last:
            # A hybrid has no checkpoint inside a system prompt, and would compute it again.
            is_cut = wish.prefix.ends_in_system
            holders = [
                h for h in holders if not wanted.chars_beyond(h.prompt) and (h.is_raw or not is_cut)
            ]
        is_typing = any(each.kind == "text" for each in model.slots.values())
        if not holders or is_typing or model.is_foreign:
            return None
        return max(each.prompt.chars_beyond(wanted) for each in holders)

    async def _restore(self, file: SlotRecord, lease: Lease, slot: int) -> bool:
        model, names_slots = self._model, self._replica.dialect.names_slots
        # An engine that may have had it anyway is saved nothing.
        is_gain = model.is_known or file.process != model.process
        real, have = slot, self._most_shared(file.prompt)
        if model.last_use != "" or model.slots:  # else no slot has been used yet
            real = await self._slots.vacate(slot if names_slots else None)
        model.displace(slot)
        if is_sound := await self._files.restore(self._slots, real, file, model.process):
            held = self._hold(slot, file.prompt, lease, len(file.tokens))
            held.is_guess, held.seconds = file.kind == "chat", file.seconds
            share = is_gain * (1 - have / file.prompt.chars)
            held.early = Early(have, share * len(file.tokens), share * file.seconds)
            self._replica.metrics.restored_tokens.inc(len(file.tokens))
            lease.restored_tokens = len(file.tokens)
        return is_sound

    async def _save(self, saving: Saving) -> None:
        model, cache = self._model, self._cache
        slot = cache.slot_for(model, Lease(), saving.prompt, time.monotonic(), "sent") or 0
        with self._replica.using(self._call):
            try:
                real, is_held = await self._files.save(self._slots, model, saving)
            except FAULTS as error:
                log.warning("A slot file could not be saved: %s", type(error).__name__)
                cache.forget(model)
                return
        self._replica.metrics.cache_files.labels("written").inc()
        slot = real if self._replica.dialect.names_slots else slot
        lease = held.lease if (held := model.slots.get(slot)) else Lease()
        if saving.cuts_chat or not is_held:
            model.displace(slot)
        if is_held:
            self._hold(slot, saving.prompt, lease, len(saving.tokens)).seconds = saving.seconds

    async def _leave_checkpoints(
        self, wanted: Fingerprint, lease: Lease, slot: int, work: EngineWork
    ) -> None:
        """Compute a cold first message's prefix apart, which is work that it would cause anyway.

        A hybrid can then go back to the prefix to save it, and to the instructions in a folder
        whose context differs.
        """
        request = self._call.request
        roles = [each.role for each in request.messages]
        is_first = "user" in roles and roles.count("assistant") <= 1 and "tool" not in roles
        if not (is_first and wanted.start_chars >= LONG_CHARS and await self._has_folder(wanted)):
            return
        assert isinstance(request, WireRequest)
        wire, turns = request.wire, request.wire.turns(request.body)
        first, last = roles.index("user"), len(roles) - 1 - roles[::-1].index("user")
        bare = wire.with_turns(request.body, [*turns[:first], wire.blank_turn()])
        starts = [
            wire.read(bare, request.envelope, request.size),
            replace(request, messages=(*request.messages[:last], Message("user", ""))),
        ]
        have = self._most_shared(wanted)
        prompts = [Prefix(each).fingerprint() for each in starts]
        for start, prompt, following in zip(starts, prompts, [prompts[1], wanted], strict=True):
            is_due = prompt.chars >= LONG_CHARS and following.chars - prompt.chars > 2 * SHORT_CHARS
            is_due &= prompt.chars - have > SHORT_CHARS
            if is_due and (rendered := await self._replica.render(start, False)):
                is_named = self._replica.names_slot(start, prompt, slot)
                held = Held(prompt, "raw", lease, time.monotonic(), is_named, is_raw=True)
                call = replace(self._call, request=start, slot=slot if is_named else None)
                call = replace(call.as_warm_up(), prompt=rendered.rstrip(), is_unsent=False)
                started = time.monotonic()
                usage = (await self._replica.complete(call, slot, held))[0].usage
                work.first_tokens += (usage.prompt_tokens or 0) - (usage.reused_tokens or 0)
                work.first_seconds += time.monotonic() - started

    def _hold(self, slot: int, prompt: Fingerprint, lease: Lease, tokens: int) -> Held:
        is_named = self._replica.dialect.names_slots
        held = Held(prompt, "raw", lease, time.monotonic(), is_named, tokens=tokens, is_raw=True)
        self._cache.hold(self._model, slot, held)
        return held

    def _seconds_for(self, wanted: Fingerprint) -> float:
        """Return how long the engine has been seen to take for this much of a prompt."""
        cached = (*self._model.slots.values(), *self._model.displaced)
        shares = ((each, each.prompt.shared_chars(wanted)) for each in cached)
        return max((each.seconds * n / each.prompt.chars for each, n in shares if n), default=0)

    def _most_shared(self, wanted: Fingerprint) -> int:
        """A chat that was restored on a wrong guess may have no checkpoint for a new session."""
        is_new = all(each.role != "assistant" for each in self._call.request.messages)
        cached = (*self._model.slots.values(), *self._model.displaced)
        usable = (each for each in cached if not (each.is_guess and is_new))
        return max((each.prompt.shared_chars(wanted) for each in usable), default=0)
