"""A connected client."""

from collections.abc import Callable
from dataclasses import dataclass, field

from ..protocol import ServerMessage
from ..speculation.policy import Rhythm
from .preferences import Preferences
from .user import User


@dataclass(eq=False)
class ClientState:
    """Its unsent text lives here, and so goes when it does."""

    send: Callable[[ServerMessage], None]
    preferences: Preferences
    user: User | None = None
    system: str | None = None
    rhythm: Rhythm = field(default_factory=Rhythm)
    box: str = ""
    replaces: str | None = None
    reply_prefix: str | None = None  # the last one that it named, which drafts assume
    typing: bool = False  # whether the box has changed since the last submit
    debounce_ms: int = 0  # what it has been asked for, until its next submit
