"""A chat service that computes the prompt while the user is still typing it."""

from .api.app import create_app
from .client import connect
from .conversation.user import User
from .errors import EarlyfillError, SetupError
from .protocol import Options
from .settings import Settings

__all__ = ["EarlyfillError", "Options", "Settings", "SetupError", "User", "connect", "create_app"]
