"""Each API that earlyfill relays has one adapter here. `interface.py` has their contract."""

from .chat_completions import CHAT_COMPLETIONS
from .interface import Wire
from .messages import MESSAGES
from .ollama import OLLAMA_CHAT
from .responses import RESPONSES

__all__ = ["CHAT_COMPLETIONS", "MESSAGES", "OLLAMA_CHAT", "RESPONSES", "WIRES"]

WIRES: tuple[Wire, ...] = (CHAT_COMPLETIONS, RESPONSES, MESSAGES, OLLAMA_CHAT)
