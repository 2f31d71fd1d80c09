"""A conversation's stored turns."""

import hashlib
import logging

from ..core import User
from ..errors import EarlyfillError
from .hooks import HookEvent
from .stores.interface import Record, StaleRecordError, Store, StoredTurn

log = logging.getLogger(__name__)


def public_id(session: str) -> str:
    """Names a conversation in stores, logs and hooks, without giving access to it."""
    return hashlib.sha256(session.encode()).hexdigest()[:32]


class History:
    def __init__(self, id: str, user: User | None, record: Record, store: Store) -> None:
        self.id = id
        self.identity: HookEvent = {
            "conversation": id,
            "user": user.id if user else None,
            "tenant": user.tenant if user else None,
        }
        self.record = record
        self._store = store

    def find(self, id: str) -> StoredTurn | None:
        return next((turn for turn in self.record.turns if turn.id == id), None)

    def position(self, replaces: str | None) -> int | None:
        """Where a message would go; None if it replaces no turn that we have."""
        ids: list[str | None] = [*(turn.id for turn in self.record.turns), None]
        return ids.index(replaces) if replaces in ids else None

    def in_prompt(self, position: int) -> list[StoredTurn]:
        """Turns that have left the prompt stay out, so that its start, and its cache, stay put."""
        earlier = self.record.turns[:position]
        return earlier[earlier[-1].stats.dropped_turns :] if earlier else []

    def event(self, position: int, text: str) -> HookEvent:
        """What a hook is told of a message."""
        before = [turn.shown() for turn in self.record.turns[:position]]
        return {**self.identity, "history": before, "text": text}

    async def add(self, turn: StoredTurn, position: int, *, is_followed: bool) -> None:
        turns = [*self.record.turns[:position], turn]
        try:
            try:
                await self._save(self.record.revision, turns)
            except StaleRecordError:
                # If the client moved here in mid-reply, the replica that it left has finished the
                # same turn. The reply to keep is the one that the client saw.
                stored = await self._store.load(self.id)
                if not (stored and is_followed and _end_in_the_same_turn(stored.turns, turns)):
                    raise
                await self._save(stored.revision, turns)
        except StaleRecordError:
            raise EarlyfillError("superseded", "This chat went on elsewhere. Reconnect.") from None
        except Exception:
            log.exception("The store failed to save a turn")
            raise EarlyfillError("backend_error", "The reply wasn't saved. Try again.") from None

    async def _save(self, revision: int, turns: list[StoredTurn]) -> None:
        record = Record(self.record.owner, revision + 1, turns)
        await self._store.save(self.id, record)
        self.record = record


def _end_in_the_same_turn(theirs: list[StoredTurn], ours: list[StoredTurn]) -> bool:
    return theirs[:-1] == ours[:-1] and theirs[-1].id == ours[-1].id
