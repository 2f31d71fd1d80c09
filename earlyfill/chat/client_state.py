"""This module describes a connected client, and what a conversation tells it."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from ..core import Mode, Progress, Reasoning, Sampling, Text, User
from ..errors import EarlyfillError
from .stores.interface import StoredTurn


class ReplyPiece(NamedTuple):
    id: str  # the turn's
    piece: Text | Reasoning


class DraftStart(NamedTuple):
    """This tells how a draft begins, and all that a submit must match for that to be its reply."""

    text: str
    after: str  # the id of the last stored turn, or ""
    replaces: str | None
    reply_prefix: str
    reasoning: str
    reply: str

    @property
    def question(self) -> tuple[str, str | None, str]:
        return self.text, self.replaces, self.reply_prefix


class HeldDrafts(NamedTuple):
    drafts: list[DraftStart]  # the newest first


Notice: TypeAlias = Progress | HeldDrafts | ReplyPiece | StoredTurn | EarlyfillError


@dataclass(eq=False)
class ClientState:
    """This tells who a client is and what it asked for, within what the server allows."""

    send: Callable[[Notice], None]
    mode: Mode
    sampling: Sampling
    user: User | None = None
    system: str | None = None
    reply_prefix: str | None = None  # unless a message names its own
    wants_drafts: bool = False  # sent ahead
    model: str = ""  # if the server has named none
    # Its conversation's group in the comparison. None if it asked for less than the server does.
    is_held_out: bool | None = None

    @property
    def owner(self) -> str:
        """Return the name by which stores know it. Users of two tenants may have the same id."""
        return json.dumps([self.user.tenant, self.user.id]) if self.user else ""
