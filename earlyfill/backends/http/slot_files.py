"""A slot file brings a prompt's cache back in a moment, also after the engine has restarted.

A file has all of its prompt but the last token. Computing that token gives probabilities that
depend on the weights and on the whole cache. They are recorded at the save, and a restored slot is
erased unless it gives the same.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from ...settings import Settings
from ..fingerprint import Fingerprint, StoredFingerprint
from ..slot_records import MOST_FILES, FileKind, Odds, SlotRecord, SlotRecords
from .cache import LONG_CHARS, ModelCache
from .errors import UNKNOWN_SHAPE, EngineError
from .llama_process import find_slot_file
from .llama_slots import LlamaSlots, Probe

log = logging.getLogger(__name__)

Result = TypeVar("Result")

FAULTS = (EngineError, OSError, *UNKNOWN_SHAPE)
_ROUNDING = 0.01  # of a log probability; another layout of the cache makes a tenth of that
_CHECKPOINT_TOKENS = 8
_UNLIKELY = -20  # the engine's softmax loses its precision far below this


class Saving(NamedTuple):
    kind: FileKind
    name: str
    prompt: Fingerprint
    tokens: list[int]
    cuts_chat: bool  # the engine has a long chat after this prompt, and must keep it
    seconds: float  # that computing it takes


class SlotFiles:
    """Until a step has ended, a slot may hold what no reply must use. So no step is cancelled."""

    def __init__(self, url: str, settings: Settings) -> None:
        self._url, self._records, self._settings = url, SlotRecords(url), settings
        self.has_folder: bool | None = None  # whether the engine has one, if that is known
        self.may_save = True
        self.is_wanted = False  # someone has come since this step began
        self._step: asyncio.Future[Any] | None = None

    @property
    def is_busy(self) -> bool:
        return bool(self._step and not self._step.done())

    async def settled(self, is_urgent: bool = True) -> None:
        """Wait for the step in flight, which leaves out what it can if that is urgent."""
        while self._step and not self._step.done():
            self.is_wanted |= is_urgent
            await asyncio.wait([self._step])

    async def run(self, step: Awaitable[Result]) -> Result:
        await self.settled()
        self._step = running = asyncio.ensure_future(step)
        self.is_wanted = False
        return await asyncio.shield(running)

    def of(self, model: ModelCache) -> list[SlotRecord]:
        return [each for each in self._records.read() if each.name and each.model == model.name]

    def nearest(self, model: ModelCache, wanted: Fingerprint, beyond: int) -> list[SlotRecord]:
        """Return those that have clearly more than so many characters of it, the best first."""

        def rank(file: SlotRecord) -> tuple[int, int, float]:
            return -file.prompt.shared_chars(wanted), file.prompt.chars, -file.used_at

        def is_usable(file: SlotRecord) -> bool:
            shared = file.prompt.shared_chars(wanted)
            is_its_chat = self._settings.remember_chats and shared > file.prompt.start_chars
            is_own = file.kind == "prefix" or (is_its_chat and 2 * shared > file.prompt.chars)
            return is_own and bool(file.odds) and shared >= beyond + LONG_CHARS

        return sorted(filter(is_usable, self.of(model)), key=rank)

    async def restore(self, slots: LlamaSlots, slot: int, file: SlotRecord, process: str) -> bool:
        """Put a file into a slot that nobody needs, and tell whether it proved sound."""
        is_sound = False
        with suppress(*FAULTS):
            await self._empty_void(slots, slot)
            # A file that is cut short makes the engine abort, so a changed one isn't even tried.
            expected = len(file.tokens) - 1, file.size
            if not file.is_changed and await slots.restore(slot, file.file) == expected:
                probe = await slots.probe(file.tokens, slot)
                is_sound = _is_reused(probe, file.tokens) and _agree(probe.odds, file.odds)
                if not probe.reused and slots.is_early_build:  # it can't reuse this model's files
                    file.odds, is_sound = {}, True
        if not is_sound:
            log.warning("The slot file %s is missing, damaged or for other weights.", file.file)
            with suppress(*FAULTS):
                await slots.erase(slot)
        file.process, file.used_at = process, time.time()
        with suppress(OSError):
            file.write() if is_sound else file.void()
        return is_sound

    async def save(self, slots: LlamaSlots, model: ModelCache, saving: Saving) -> tuple[int, bool]:
        """Return the slot that it has used, and whether that now holds the prompt."""
        kind, name, prompt, tokens, cuts_chat, seconds = saving
        weights = await slots.weights()
        if cuts_chat:
            await slots.copy_to_ram(tokens)
        slot, _ = await slots.cache(tokens[:-1])
        file = SlotRecord(url=self._url, model=model.name, kind=kind, place=0)
        count = 0
        if not self.is_wanted:
            file.place = self._place_for(kind, name, weights)
            file.write()  # as void, so that a crash leaves none that is taken for whole
            with suppress(EngineError):
                count, file.size = await slots.save(slot, file.file)
        probe = await slots.probe(tokens, slot)
        # Another client's request may have slipped in, and its text must not stay in the file.
        if count == len(tokens) - 1 and _is_reused(probe, tokens):
            file.name, file.tokens, file.blocks = name, tokens, StoredFingerprint.of(prompt)
            file.weights, file.process, file.odds = weights, model.process, probe.odds
            file.saved_at = file.used_at = time.time()
            file.seconds = seconds
            if path := await asyncio.to_thread(find_slot_file, file.file, file.size):
                file.locate(path)
            self._keep_within_size(file.write())
        if not (cuts_chat or (self._void() and not self.is_wanted)):
            return slot, True
        # While a slot holds a chat's start, the engine never fetches that chat from RAM.
        await slots.vacate(slot)
        await self._empty_void(slots, slot)
        if await slots.keeps_displaced(slot) or not (file.name and self.may_save):
            return slot, False
        model.traits = model.traits and model.traits._replace(keeps_displaced=False)
        return slot, await self.restore(slots, slot, file, model.process)

    def _place_for(self, kind: FileKind, name: str, weights: str) -> int:
        taken = {each.place: each for each in self._records.read(True) if each.kind == kind}

        def rank(place: int) -> float:
            """Its own comes first, then a void one, a new one, and the one used longest ago."""
            if not (file := taken.get(place)):
                return 1
            return -1 if (file.name, file.weights) == (name, weights) else file.used_at

        return min(range(MOST_FILES), key=rank)

    def _keep_within_size(self, newest: SlotRecord) -> None:
        """One that is too large alone ends the saving, which would only wear the disk."""
        room = int(self._settings.slot_files_size)
        for file in sorted(self._records.read(True), key=lambda each: -each.used_at):
            if file.size <= room:
                room -= file.size
            else:
                file.void()
        if newest.size > self._settings.slot_files_size:
            log.warning("A slot file takes %d bytes, which is over --slot-files-size.", newest.size)
            self.may_save = False

    def _void(self) -> list[SlotRecord]:
        return [each for each in self._records.read(True) if not each.name]

    async def _empty_void(self, slots: LlamaSlots, slot: int) -> None:
        await empty_files(slots, slot, self._void())


async def empty_files(slots: LlamaSlots, slot: int, files: Iterable[SlotRecord]) -> None:
    """This erases the slot. A record goes only once its file is empty."""
    for file in files:
        if await slots.empty(slot, file.file):
            file.path.unlink(missing_ok=True)


def _is_reused(probe: Probe, tokens: list[int]) -> bool:
    """Where a prompt is shorter than its window, the engine goes back to the last checkpoint."""
    return len(tokens) - probe.reused <= _CHECKPOINT_TOKENS


def _agree(found: Odds, recorded: Odds) -> bool:
    """Tokens that are about as likely may change places, and so drop out of the list."""

    def ranked(odds: Odds) -> list[float]:
        return sorted(max(each, _UNLIKELY) for each in odds.values())

    pairs = [*zip(ranked(found), ranked(recorded), strict=False)]
    best = max(recorded, key=recorded.__getitem__)
    pairs.append((found.get(best, _UNLIKELY), recorded[best]))
    return len(found) == len(recorded) and all(abs(a - b) <= _ROUNDING for a, b in pairs)
