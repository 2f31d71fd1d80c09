"""earlyfill computes the prompt while the user is still typing it."""

from .api.app import create_app
from .client import connect
from .core import Finish, Message, Reasoning, Request, Text, ToolCall, Usage, User
from .errors import EarlyfillError, SetupError
from .predictors.interface import Ending, Typing
from .protocol import Options, Trial
from .settings import Settings
from .speculation.box import TextBox
from .speculation.speculator import Speculator

__all__ = [
    "EarlyfillError",
    "Ending",
    "Finish",
    "Message",
    "Options",
    "Reasoning",
    "Request",
    "Settings",
    "SetupError",
    "Speculator",
    "Text",
    "TextBox",
    "ToolCall",
    "Trial",
    "Typing",
    "Usage",
    "User",
    "connect",
    "create_app",
]
