"""This module checks keys, and keeps other sites' pages from using a visitor's browser."""

import logging
import re
import secrets
from base64 import b64decode
from contextlib import suppress
from functools import lru_cache
from ipaddress import ip_address
from urllib.parse import urlsplit

from pydantic import SecretStr
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from .settings import Settings, advice_for_file, is_loopback

log = logging.getLogger(__name__)

_DEFAULT_PORTS = {"http": ":80", "https": ":443"}
_ORIGINS_LOGGED = 100
_address = lru_cache(64)(ip_address)  # every hint would parse the same few


def is_key(given: str | None, key: SecretStr) -> bool:
    return secrets.compare_digest((given or "").encode(), key.get_secret_value().encode())


def has_key(headers: Headers, key: SecretStr) -> bool:
    given = headers.get("authorization", "").encode("latin-1")
    return secrets.compare_digest(given, f"Bearer {key.get_secret_value()}".encode())


def has_password(headers: Headers, key: SecretStr) -> bool:
    scheme, _, pair = headers.get("authorization", "").partition(" ")
    with suppress(ValueError):
        return scheme == "Basic" and is_key(b64decode(pair).decode().partition(":")[2], key)
    return False


def is_remote(request: Request) -> bool:
    with suppress(ValueError):
        return bool(request.client and not _address(request.client.host).is_loopback)
    return False


class OriginMiddleware:
    """WebSockets have no same-origin rule, and DNS rebinding gets round the one on loopback."""

    def __init__(self, app: ASGIApp, settings: Settings, refusal: ASGIApp | None = None) -> None:
        """With a `refusal` to answer them with, HTTP requests have their origin checked too."""
        self._app, self._refusal = app, refusal
        self._origins = re.compile("|".join(map(_pattern, settings.allow_origin)) or "(?!)")
        self._hosts = {_host_name(host) for host in settings.allow_host}
        self._refused: set[str] = set()
        self._allows_host = lru_cache(64)(self._check_host)
        self._any_host = "*" in self._hosts or not (self._hosts or is_loopback(settings.host))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] != "lifespan":
            headers, is_socket = Headers(scope=scope), scope["type"] == "websocket"
            host = headers.get("host", "")
            refuse = WebSocketClose() if is_socket else self._refusal  # a 403, before a handshake
            if not (self._allows_host(host[:300]) or _is_probe(scope, host)):
                refusal = PlainTextResponse("Unknown Host. Add it with --allow-host.", 403)
                app = WebSocketClose() if is_socket else refusal
            elif refuse and not self._allows_origin(headers.get("origin"), host):
                app = refuse
                self._explain(headers["origin"][:200])
        await app(scope, receive, send)

    def _explain(self, origin: str) -> None:
        """A browser doesn't tell its page why a socket was refused, so only the log can."""
        if origin not in self._refused and len(self._refused) < _ORIGINS_LOGGED:
            self._refused.add(origin)
            advice = advice_for_file(origin) or "add it with --allow-origin"
            log.warning("Refused a page at %r. If it is yours: %s.", origin, advice)

    def _check_host(self, host: str) -> bool:
        name = _host_name(host)
        return self._any_host or name in self._hosts or is_loopback(name)

    def _allows_origin(self, origin: str | None, host: str) -> bool:
        if origin is None:  # only browsers send one
            return True
        own = {_normal(f"{scheme}://{host}") for scheme in _DEFAULT_PORTS}
        return _normal(origin) in own or bool(self._origins.fullmatch(_normal(origin)))


def _is_probe(scope: Scope, host: str) -> bool:
    """A probe goes to a pod's own address. DNS rebinding needs a name, and so gains nothing."""
    with suppress(ValueError):
        path = scope["path"].removeprefix(scope["root_path"])
        return path in ("/healthz", "/metrics", "/status") and bool(ip_address(_host_name(host)))
    return False


def _normal(origin: str) -> str:
    origin = origin.lower().removesuffix("/")
    return origin.removesuffix(_DEFAULT_PORTS.get(origin.partition(":")[0], ""))


def _pattern(allowed: str) -> str:
    if allowed == "*":
        return ".*"
    return re.escape(_normal(allowed)).replace(r":\*", r"(:\d+)?").replace(r"\*", r"[\w.+-]+")


def _host_name(host: str) -> str:
    with suppress(ValueError):
        return urlsplit(f"//{host}").hostname or ""
    return ""
