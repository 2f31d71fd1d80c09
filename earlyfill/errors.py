"""These failures are explained to a person instead of being shown as a crash."""

from collections.abc import Iterator
from contextlib import contextmanager


class SetupError(Exception):
    """The service or a command can't start. The message is one line that says what to change."""


@contextmanager
def explained(problem: str) -> Iterator[None]:
    """Turn any error into a SetupError with its first line. The causes are too many to list."""
    try:
        yield
    except Exception as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise SetupError(f"{problem}. ({cause})") from error


class EarlyfillError(Exception):
    """This exception carries an `error` message of the protocol.

    Attributes:
        code: The kind of error, such as `too_long`. docs/protocol.md lists them.
        message: A sentence for a person. It never quotes a user's text.
        id: The submit that failed, or None if the error is about the connection.
    """

    def __init__(self, code: str, message: str, id: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.id = id


class ClosingError(EarlyfillError):
    """This error ends the connection, even though its code usually doesn't."""
