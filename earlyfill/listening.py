"""This module takes the port that the service listens on."""

import socket

from .errors import SetupError
from .settings import Settings


def listen(settings: Settings) -> socket.socket:
    """Take the port. That is done before the model loads, to report a clash at once."""
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise SetupError(
            f"Can't listen on {settings.host} port {settings.port}: {cause}. "
            "Pick another --port or --host."
        ) from None
    # Connections inherit this. Without it, a small frame can wait 40 ms for the last one's ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def address(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
