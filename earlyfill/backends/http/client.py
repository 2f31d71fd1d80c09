"""A client speaks HTTP to one engine, and turns every way of failing into an EngineError."""

import asyncio
import json
import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from functools import lru_cache, partial
from typing import Any
from urllib.parse import unquote

import httpx
from pydantic_core import to_json

from ...outbound import transport_to
from ...settings import Settings, without_secrets
from ...wire import WIRES
from ...wire.events import lines
from ...wire.interface import Envelope, Headers, Json, ReportedError
from ...wire.parts import without
from .errors import EngineError, SilenceError, classify

_CONNECT_SECONDS = 3
# These are about the connection to us or the bytes on it, or are ours to set.
_NOT_FOR_CLIENTS = re.compile(
    r"connection|keep-alive|transfer-encoding|te|trailer|upgrade|proxy-.*|alt-svc|set-cookie2?"
    r"|content-(length|encoding|md5|digest)|(repr-)?digest|date|server|strict-transport-security"
    r"|access-control-.*|x-accel-.*|x-earlyfill"
)


class _NoCookies(httpx.Cookies):
    def extract_cookies(self, response: httpx.Response) -> None:
        pass


class _CookielessClient(httpx.AsyncClient):
    """All callers share it, so it must keep no cookie. Not looking for any also saves time."""

    cookies: Any = _NoCookies()


class Client:
    def __init__(self, url: str, settings: Settings) -> None:
        self._address = address = httpx.URL(url)
        self.name = address.netloc.decode()  # without any password
        self.url = without_secrets(url)
        root = address.raw_path.partition(b"?")[0].decode().rstrip("/")
        # A service's address with a path is taken to have its version in it.
        self._version = "/v1" if settings.backend == "openai" and root else ""
        self._root = root if self._version else root.removesuffix("/v1")
        self._key = settings.backend_key.get_secret_value().strip() if settings.backend_key else ""
        self._is_bearer = bool(self._key) and not settings.backend_key_header
        # A relayed request's client has its own patience.
        self.seconds, self.relay_seconds = settings.reply_timeout, settings.backend_timeout
        self.removed = {name for name, value in settings.backend_options.items() if value is None}
        self.on_answer: Callable[[httpx.Response], None] = lambda _: None
        # Parsing an address is a tenth of a relayed request's cost.
        self._url = lru_cache(self._locate)
        # A request is never sent twice, so it must not go out on a connection that the engine is
        # just closing, as llama-server does after a stream. Ollama never closes one.
        is_secure, is_ollama = address.scheme == "https", settings.backend == "ollama"
        is_kept = is_ollama or (is_secure and settings.backend != "llama-server")
        self._http = _CookielessClient(
            headers=self._credentials(settings) | ({} if is_kept else {"Connection": "close"}),
            # Its read timeout would be no use, since comments and pings count as reading.
            timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),
            # Below the five seconds after which most engines close an idle connection.
            transport=transport_to(
                url, limits=httpx.Limits(max_connections=None, keepalive_expiry=4)
            ),
            trust_env=False,
        )

    async def text(
        self,
        path: str,
        body: Json | None = None,
        headers: Mapping[str, str] | None = None,
        is_slow: bool = False,
    ) -> str:
        """Send a GET, or with a body a POST. Loading a model or a long prompt has no time limit."""
        limit = self.silence(None if is_slow else self.seconds)
        async with limit, self.answer(path, body, headers) as answer:
            await self.check(answer, body)
            await answer.aread()
            return answer.text

    async def json(self, path: str, body: Json | None = None, **options: Any) -> Any:
        with self.failures():
            return json.loads(await self.text(path, body, **options))

    async def stream(
        self,
        path: str,
        body: Json,
        headers: Mapping[str, str],
        split: Callable[[AsyncIterator[bytes]], AsyncGenerator[str]],
    ) -> AsyncGenerator[str]:
        """Yield what `split` finds in the answer. Closing the generator hangs up."""
        async with self.answer(path, body, headers) as answer:
            await self.check(answer, body)
            is_whole = "application/json" in answer.headers.get("content-type", "")
            async with aclosing((lines if is_whole else split)(answer.aiter_bytes())) as events:
                async for data in events:
                    yield data

    @asynccontextmanager
    async def answer(
        self, path: str, body: Json | None, headers: Mapping[str, str] | None
    ) -> AsyncIterator[httpx.Response]:
        """Send a GET, or with a body a POST of JSON."""
        method, content = "GET", b""
        if body is not None:
            unstored = {"store": False} if body.get("store") is False else {}
            wires = (each for each in WIRES if path.partition("?")[0] == each.path)
            removed = self.removed if all(each.takes_backend_options for each in wires) else ()
            method, content = "POST", to_json(without(removed, body) | unstored)
            headers = {**(headers or {}), "content-type": "application/json"}
        async with self.send(method, path, content, headers or {}) as answer:
            self.on_answer(answer)
            yield answer

    @asynccontextmanager
    async def send(
        self, method: str, path: str, content: bytes, headers: Mapping[str, str]
    ) -> AsyncIterator[httpx.Response]:
        """Send a request once, and yield its answer whatever the status. Leaving hangs up."""
        raw = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in headers.items()]
        with self.failures():
            url = self._url(path)
            async with self._http.stream(
                method, url, content=content or None, headers=raw
            ) as answer:
                yield answer

    def headers_for(self, envelope: Envelope, is_early: bool, path: str) -> dict[str, str]:
        """Return a client's headers, and our key also where that API's clients put it."""
        headers: dict[str, str] = {}
        for name, value in envelope.headers(is_early):
            headers[name] = f"{headers[name]}, {value}" if name in headers else value
        wires = (w for w in WIRES if path.startswith(w.path) or headers.keys() & w.version_headers)
        names = filter(None, (each.key_header for each in wires))
        return headers | dict.fromkeys(names if self._is_bearer else (), self._key)

    @asynccontextmanager
    async def silence(self, seconds: float | None) -> AsyncIterator[Callable[..., None]]:
        """Fail after so long, unless the function that this yields is called meanwhile."""
        with self.failures():
            try:
                async with asyncio.timeout(seconds) as limit:
                    yield partial(_extend, limit, seconds)
            except TimeoutError:
                problem = f"was silent for over {seconds or 0:g} s, which is --backend-timeout"
                raise SilenceError(problem, "down") from None

    def headers_of(self, answer: httpx.Response) -> Headers:
        """Return the headers that pass on to the client."""
        named = answer.headers.get("connection", "").lower().replace(",", " ").split()
        return tuple(
            (name, self.redacted(value).decode("latin-1"))
            for raw, value in answer.headers.raw
            if not (_NOT_FOR_CLIENTS.fullmatch(name := raw.decode().lower()) or name in named)
        )

    async def check(self, answer: httpx.Response, sent: Json | None) -> None:
        if not answer.is_success:
            raise self._error(answer.status_code, await answer.aread(), sent, answer.headers)

    def reported(self, reported: ReportedError, sent: Json) -> EngineError:
        code = error.get("code") if isinstance(error := reported.args[0], dict) else None
        return self._error(code if code in range(400, 600) else None, to_json(error), sent, {})

    @contextmanager
    def reported_errors(self, sent: Json) -> Iterator[None]:
        try:
            yield
        except ReportedError as error:
            raise self.reported(error, sent) from None

    def redacted(self, data: bytes) -> bytes:
        """A short key is a placeholder, and would be found in any text."""
        return data.replace(self._key.encode(), b"[key]") if len(self._key) >= 8 else data

    async def ping(self) -> None:
        """Raise only if nothing is listening. A busy engine may answer late, or with an error."""
        with self.failures(), suppress(httpx.ReadTimeout, httpx.ReadError, httpx.ProtocolError):
            await self._http.head(self._url("/"), timeout=1)

    async def close(self) -> None:
        await self._http.aclose()

    @contextmanager
    def failures(self) -> Iterator[None]:
        try:
            yield
        except (httpx.ConnectError, httpx.ConnectTimeout):
            raise EngineError("can't be reached", "down", may_have_run=False) from None
        except (httpx.TimeoutException, TimeoutError):
            raise EngineError("was silent for too long", "down") from None
        except httpx.HTTPError as error:
            raise EngineError(f"broke off ({type(error).__name__})", "down") from None
        except ValueError:
            raise EngineError("didn't answer in JSON") from None

    def _locate(self, path: str) -> httpx.URL:
        path, _, query = path.removeprefix(self._version).partition("?")
        ours = self._address.params  # these stand, whatever a client has in its query
        theirs = (each for each in query.split("&") if unquote(each.partition("=")[0]) not in ours)
        query = "&".join(filter(None, (self._address.query.decode(), *theirs)))
        return self._address.copy_with(raw_path=f"{self._root}{path}?{query}".rstrip("?").encode())

    def _credentials(self, settings: Settings) -> dict[str, str]:
        """Azure wants `api-key`, and is known by its query. A gateway before it may want either."""
        if self._key and settings.backend_key_header:
            return {settings.backend_key_header: self._key}
        azure = {"api-key": self._key} if "api-version" in self._address.params else {}
        return {"Authorization": f"Bearer {self._key}", **azure} if self._key else {}

    def _error(
        self, status: int | None, data: bytes, sent: Json | None, headers: Mapping[str, str]
    ) -> EngineError:
        detail = self.redacted(data).decode(errors="replace")[:500]
        return classify(status, detail, sent or {}, headers)


def _extend(limit: asyncio.Timeout, seconds: float | None, is_waiting: bool = False) -> None:
    """Moving a timer at every token would be a good part of a relayed stream's cost."""
    if is_waiting or seconds is None:  # for a slow client, which is no fault of the engine's
        limit.reschedule(None)
    elif (limit.when() or 0) < (later := asyncio.get_running_loop().time() + seconds):
        limit.reschedule(later + seconds / 100)
