"""The two kinds of failure that are explained to a person instead of raised as a crash."""


class SetupError(Exception):
    """Something can't start. The message is one line, and says what to change."""


class EarlyfillError(Exception):
    """An `error` message of the protocol. It never quotes a user's text."""

    def __init__(self, code: str, message: str, id: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.id = id
