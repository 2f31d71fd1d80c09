"""Admission decides who may connect, by their token, the host's hooks and the limits."""

import logging
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from starlette.websockets import WebSocket

from ...access import has_key, is_key
from ...core import User
from ...errors import EarlyfillError
from ...limits import ConnectionLimit
from ...protocol import Hello
from ..registry import ConversationRegistry
from .tokens import TokenReader

log = logging.getLogger(__name__)

Authenticate: TypeAlias = Callable[[WebSocket, str | None], Awaitable[User | None]]
SystemPrompt: TypeAlias = Callable[[User | None], Awaitable[str | None]]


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
        self.by_user = ConnectionLimit(
            settings.user_connections, "rate_limited", "Close one of your other chats."
        )
        self._authenticate, self._system_prompt = authenticate, system_prompt
        self._system, self._tokens = settings.system_prompt, TokenReader(settings)
        self.metrics.connections.set_function(lambda: self.everyone.open.total())

    async def identify(self, socket: WebSocket, hello: Hello) -> tuple[User | None, str | None]:
        """Return the user, and their system prompt."""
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
        if key and not (is_key(token, key) or has_key(socket.headers, key)):
            raise EarlyfillError("unauthorized", "Send EARLYFILL_API_KEY as the token in hello.")
        return None
