"""A conversation's stored turns, and the prompts and hook events that are made from them."""

import hashlib
import logging

from ..core.request import Chat, build_chat, with_context
from ..errors import EarlyfillError
from ..protocol import Turn
from .hooks import Event
from .stores.interface import Record, StaleRecordError, Store, StoredTurn
from .user import User

log = logging.getLogger(__name__)


def public_id(session: str) -> str:
    """Names a conversation in stores, logs and hooks, without giving access to it."""
    return hashlib.sha256(session.encode()).hexdigest()[:32]


class History:
    def __init__(self, id: str, user: User | None, record: Record, store: Store) -> None:
        self.id = id
        self.identity: Event = {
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

    def chat(self, system: str | None, position: int, content: str) -> Chat:
        """Turns that have left the prompt stay out, so that its start, and its cache, stay put."""
        earlier = self.record.turns[:position]
        kept = earlier[earlier[-1].stats.dropped_turns :] if earlier else []
        return build_chat(
            system, ((with_context(t.context, t.text), t.reply) for t in kept), content
        )

    def event(self, position: int, text: str) -> Event:
        """What a hook is told of a message. The turns before it are as `ready` shows them."""
        shown = set(Turn.model_fields)
        before = [turn.model_dump(include=shown) for turn in self.record.turns[:position]]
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
