"""Who may connect, and how many: tokens, the host's sign-in hooks, and limits."""

import logging
import secrets
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

import jwt
from pydantic import BaseModel, ConfigDict, Field, SecretStr, ValidationError
from starlette.datastructures import Headers
from starlette.websockets import WebSocket

from ..conversation.registry import ConversationRegistry
from ..core import User
from ..errors import ClosingError, EarlyfillError
from ..protocol import Hello

log = logging.getLogger(__name__)

Authenticate: TypeAlias = Callable[[WebSocket, str | None], Awaitable[User | None]]
SystemPrompt: TypeAlias = Callable[[User | None], Awaitable[str | None]]


def has_key(headers: Headers, key: SecretStr) -> bool:
    given = headers.get("authorization", "").encode("latin-1")
    return secrets.compare_digest(given, f"Bearer {key.get_secret_value()}".encode())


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
        self._system = settings.system_prompt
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
        if not self._authenticate:
            secret = self.settings.auth_secret
            return read_token(token, secret) if secret else None
        if not isinstance(user := await self._authenticate(socket, token), User):
            raise EarlyfillError("unauthorized", "Sign in, and then reconnect.")
        return user


class _Claims(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)

    sub: str = Field(min_length=1)
    exp: float
    # Any constraint makes pydantic refuse a lone surrogate, which would crash the tokenizer.
    tenant: str | None = Field(None, min_length=0)
    system: str | None = Field(None, min_length=0)


def expired() -> EarlyfillError:
    return EarlyfillError("unauthorized", "The token has expired. Reconnect with a fresh one.")


def read_token(token: str | None, secret: SecretStr) -> User:
    if not token:
        raise EarlyfillError("unauthorized", "Send a token in hello.")
    try:
        # The signer's clock may be ahead of ours, and its user ids may be numbers.
        fields = jwt.decode(
            token,
            secret.get_secret_value(),
            algorithms=["HS256"],
            options={"verify_iat": False, "verify_sub": False},
        )
        claims = _Claims.model_validate(fields)
    except jwt.ExpiredSignatureError:
        raise expired() from None
    except (jwt.InvalidTokenError, ValidationError, TypeError, OverflowError):
        advice = "Send a JWT with sub and exp, signed with HS256 and this server's secret."
        raise EarlyfillError("unauthorized", advice) from None
    return User(claims.sub, claims.tenant, claims.system, claims.exp)
