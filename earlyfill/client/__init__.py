"""This package is an async client for the WebSocket protocol."""

from .connection import Client, connect
from .reply import Reply

__all__ = ["Client", "Reply", "connect"]
