"""A connected client, and what a conversation tells it."""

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


Notice: TypeAlias = Progress | ReplyPiece | StoredTurn | EarlyfillError


@dataclass(frozen=True, eq=False)
class ClientState:
    """Who it is, and what it asked for, within what the server allows."""

    send: Callable[[Notice], None]
    mode: Mode
    sampling: Sampling
    user: User | None = None
    system: str | None = None
    reply_prefix: str | None = None  # unless a message names its own

    @property
    def owner(self) -> str:
        """As stores know it. Users of two tenants may have the same id."""
        return json.dumps([self.user.tenant, self.user.id]) if self.user else ""
