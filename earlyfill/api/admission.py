"""Who may connect, and how many: tokens, the host's sign-in hooks, and limits."""

import logging
import secrets
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

from pydantic import SecretStr
from starlette.datastructures import Headers
from starlette.websockets import WebSocket

from ..conversation.registry import ConversationRegistry
from ..core import User
from ..errors import ClosingError, EarlyfillError
from ..protocol import Hello
from .tokens import TokenReader

log = logging.getLogger(__name__)

Authenticate: TypeAlias = Callable[[WebSocket, str | None], Awaitable[User | None]]
SystemPrompt: TypeAlias = Callable[[User | None], Awaitable[str | None]]


def has_key(headers: Headers, key: SecretStr) -> bool:
    given = headers.get("authorization", "").encode("latin-1")
    return secrets.compare_digest(given, f"Bearer {key.get_secret_value()}".encode())


def _is_key(token: str | None, key: SecretStr) -> bool:
    return secrets.compare_digest((token or "").encode(), key.get_secret_value().encode())


class ConnectionLimit:
    """Connections, by a key such as their user."""

    def __init__(self, limit: int, code: str, refusal: str) -> None:
        self.open: Counter[str] = Counter()
        self._limit, self._code, self._refusal = limit, code, refusal

    @contextmanager
    def counting(self, key: str = "") -> Iterator[None]:
        if self.open[key] >= self._limit:
            raise ClosingError(self._code, self._refusal)
        self.open[key] += 1
        try:
            yield
        finally:
            self.open[key] -= 1
            if not self.open[key]:
                del self.open[key]


class Admission:
    def __init__(
        self,
        registry: ConversationRegistry,
        authenticate: Authenticate | None,
        system_prompt: SystemPrompt | None,
    ) -> None:
        self.registry = registry
        self.settings = settings = registry.services.settings
        self.metrics = registry.services.metrics
        self.everyone = ConnectionLimit(
            settings.max_connections, "overloaded", "The server is full. Try again soon."
        )
        self.typing = ConnectionLimit(settings.max_connections, "overloaded", "The server is full.")
        self.by_user = ConnectionLimit(
            settings.user_connections, "rate_limited", "Close one of your other chats."
        )
        self._authenticate, self._system_prompt = authenticate, system_prompt
        self._system, self._tokens = settings.system_prompt, TokenReader(settings)
        self.metrics.connections.set_function(lambda: self.everyone.open.total())

    async def identify(self, socket: WebSocket, hello: Hello) -> tuple[User | None, str | None]:
        """The user, and their system prompt."""
        try:
            user = await self._user(socket, hello.token)
            hooked = await self._system_prompt(user) if self._system_prompt else None
        except EarlyfillError:
            raise
        except Exception:
            log.exception("A hook failed at hello")
            raise EarlyfillError("backend_error", "Signing in failed. Try again soon.") from None
        choices = (hooked, user.system if user else None, self._system)
        return user, next((each for each in choices if each is not None), None)

    async def _user(self, socket: WebSocket, token: str | None) -> User | None:
        if self._authenticate:
            if not isinstance(user := await self._authenticate(socket, token), User):
                raise EarlyfillError("unauthorized", "Sign in, and then reconnect.")
            return user
        if self.settings.needs_token:
            return await self._tokens.read(token)
        key = self.settings.api_key
        if key and not (_is_key(token, key) or has_key(socket.headers, key)):
            raise EarlyfillError("unauthorized", "Send EARLYFILL_API_KEY as the token in hello.")
        return None
