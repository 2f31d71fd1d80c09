"""A chat service that computes the prompt while the user is still typing it."""

from .client import connect
from .errors import EarlyfillError, SetupError
from .protocol import Options
from .server.app import create_app
from .session.user import User
from .settings import Settings

__all__ = ["EarlyfillError", "Options", "Settings", "SetupError", "User", "connect", "create_app"]
