"""Each API that earlyfill relays has one adapter here. `interface.py` has their contract."""

from .chat_completions import CHAT_COMPLETIONS
from .interface import Wire

WIRES: tuple[Wire, ...] = (CHAT_COMPLETIONS,)
