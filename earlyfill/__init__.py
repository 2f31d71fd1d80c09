"""earlyfill computes the prompt while the user is still typing it."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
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

# They are imported on demand, so that `earlyfill run` can start its program at once.
_MODULES = (
    *("errors", "core", "settings", "protocol", "predictors.interface", "client"),
    *("speculation.box", "speculation.speculator", "api.app"),
)


def __getattr__(name: str) -> object:
    for each in _MODULES if name in __all__ else ():
        if hasattr(module := import_module(f".{each}", __name__), name):
            return globals().setdefault(name, getattr(module, name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
