"""A history has a conversation's stored turns."""

import hashlib
import logging
import time
from collections import deque
from dataclasses import replace

from ..core import User
from ..errors import EarlyfillError
from .hooks import HookEvent
from .stores.interface import Record, StaleRecordError, Store, StoredTurn

log = logging.getLogger(__name__)

_CLOCK_SECONDS = 1  # the store's idea of when a conversation expires may differ from ours


def public_id(session: str) -> str:
    """This id names a conversation in stores, logs and hooks, without giving access to it."""
    return hashlib.sha256(session.encode()).hexdigest()[:32]


class History:
    def __init__(
        self, id: str, user: User | None, record: Record, store: Store, retention: float
    ) -> None:
        self.id = id
        self.identity: HookEvent = {
            "conversation": id,
            "user": user.id if user else None,
            "tenant": user.tenant if user else None,
        }
        self.record = record
        self._store, self._retention = store, retention
        self._expired_ids: set[str] = set()
        self._unconfirmed: deque[StoredTurn] = deque(maxlen=8)  # whose saves failed

    def find(self, id: str) -> StoredTurn | None:
        return next((turn for turn in self.record.turns if turn.id == id), None)

    def position(self, replaces: str | None) -> int | None:
        """Return where a message would go, or None if it replaces no turn that we have."""
        ids: list[str | None] = [*(turn.id for turn in self.record.turns), None]
        if replaces in ids:
            return ids.index(replaces)
        return 0 if replaces in self._expired_ids else None

    def in_prompt(self, position: int) -> list[StoredTurn]:
        """Turns that have left the prompt stay out, so that its start, and its cache, stay put."""
        earlier = self.record.turns[:position]
        return earlier[earlier[-1].stats.dropped_turns :] if earlier else []

    def event(self, position: int, text: str) -> HookEvent:
        """Return what a hook is told of a message."""
        before = [turn.shown() for turn in self.record.turns[:position]]
        return {**self.identity, "history": before, "text": text}

    def forget_if_expired(self) -> None:
        """The store deletes it by itself, but a client may stay connected for longer."""
        if self.record.is_expired and self.record.turns:
            self._expired_ids = {turn.id for turn in self.record.turns}
            self.record = replace(self.record, turns=[])

    async def add(self, turn: StoredTurn, position: int, *, is_followed: bool) -> None:
        turns = [*self.record.turns[:position], turn]
        try:
            try:
                await self._save(self.record.revision, turns)
            except StaleRecordError:
                await self._save_over(await self._store.load(self.id), turns, is_followed)
        except StaleRecordError:
            raise EarlyfillError("superseded", "This chat went on elsewhere. Reconnect.") from None
        except Exception:
            self._unconfirmed.append(turn)
            log.exception("The store failed to save a turn")
            raise EarlyfillError("backend_error", "The reply wasn't saved. Try again.") from None

    async def _save_over(
        self, stored: Record | None, turns: list[StoredTurn], is_followed: bool
    ) -> None:
        """The store isn't as we left it. Raises StaleRecordError if it has a turn that we lack."""
        if not stored:
            if time.time() < self.record.expires - _CLOCK_SECONDS:  # so it was deleted
                raise StaleRecordError
            stats = replace(turns[-1].stats, dropped_turns=0)
            await self._save(0, [turns[-1].model_copy(update={"stats": stats})])
            return
        # A save that timed out may have got through all the same. Its client was told otherwise.
        is_unconfirmed = stored.turns[-1] in self._unconfirmed and (
            stored.turns[: len(turns) - 1] == turns[:-1]
        )
        # If the client moved here in mid-reply, the replica that it left has finished the same
        # turn. The reply to keep is the one that the client saw.
        if not (is_unconfirmed or (is_followed and _end_in_the_same_turn(stored.turns, turns))):
            raise StaleRecordError
        await self._save(stored.revision, turns)

    async def _save(self, revision: int, turns: list[StoredTurn]) -> None:
        record = Record(self.record.owner, revision + 1, turns, time.time() + self._retention)
        await self._store.save(self.id, record)
        self.record = record
        self._unconfirmed.clear()


def _end_in_the_same_turn(theirs: list[StoredTurn], ours: list[StoredTurn]) -> bool:
    return theirs[:-1] == ours[:-1] and theirs[-1].id == ours[-1].id
