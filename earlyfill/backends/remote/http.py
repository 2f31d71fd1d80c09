"""HTTP to one engine, with every way of failing turned into an EngineError."""

import json
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping
from contextlib import (
    AbstractAsyncContextManager,
    aclosing,
    asynccontextmanager,
    contextmanager,
    suppress,
)
from functools import cache
from typing import Any

import httpx
from pydantic_core import to_json

from ...openai_format import EventSplitter
from ...settings import Settings

_CONNECT_SECONDS = 3
_RELAY_SECONDS = 600  # as OpenAI's own clients wait: an answer that isn't streamed is long silent
_TOO_LONG = ("context size", "context length", "context_length", "maximum model length")


class EngineError(Exception):
    """Its message is safe to log. `detail` is the engine's own, and may quote the prompt."""

    def __init__(self, problem: str, status: int | None = None, detail: str = "") -> None:
        super().__init__(problem)
        self.status = status
        self.detail = detail

    @property
    def is_too_long(self) -> bool:
        return any(words in self.detail.lower() for words in _TOO_LONG)

    @property
    def is_the_requests_fault(self) -> bool:
        """So that it is no reason to avoid the engine."""
        return self.is_too_long or self.status in (400, 413, 422)


class Http:
    def __init__(self, url: str, settings: Settings) -> None:
        url = url.rstrip("/")
        address = httpx.URL(url if settings.backend == "openai" else url.removesuffix("/v1"))
        self.name = address.netloc.decode()  # without any password
        self.has_path = address.path not in ("", "/")
        self._key = settings.backend_key.get_secret_value().strip() if settings.backend_key else ""
        is_given = "backend_timeout" in settings.model_fields_set
        seconds = settings.backend_timeout if is_given else _RELAY_SECONDS
        self._relay_timeout = httpx.Timeout(seconds, connect=_CONNECT_SECONDS)
        # Parsing an address takes a tenth of all that a relayed request costs.
        self._url = cache(lambda path: self._client.build_request("GET", path).url)
        self._client = httpx.AsyncClient(
            base_url=address,
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx.Timeout(settings.backend_timeout, connect=_CONNECT_SECONDS),
            # Below the five seconds after which most engines close an idle connection.
            limits=httpx.Limits(max_connections=None, keepalive_expiry=4),
            trust_env=address.scheme == "https",  # unsent text never goes to a proxy in the clear
        )

    async def text(
        self,
        path: str,
        body: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> str:
        """A GET, or with a body a POST."""
        async with self._answer(path, body, headers, self._client.timeout) as answer:
            await self.check(answer)
            await answer.aread()
            return answer.text

    async def json(
        self,
        path: str,
        body: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Any:
        with self._failures():
            return json.loads(await self.text(path, body, headers))

    async def events(
        self, path: str, body: Mapping[str, Any], headers: Mapping[str, str]
    ) -> AsyncGenerator[Any]:
        """The objects in server-sent events or JSON lines. Leaving early hangs up."""
        async with self._answer(path, body, headers, self._client.timeout) as answer:
            await self.check(answer)
            splitter = EventSplitter()
            async for chunk in answer.aiter_bytes():
                for data in splitter.push(chunk):
                    yield self._event(data)

    def relay(
        self, path: str, body: Mapping[str, Any] | None, headers: Mapping[str, str]
    ) -> AbstractAsyncContextManager[httpx.Response]:
        """The answer, whatever its status. Leaving early hangs up."""
        return self._answer(path, body, headers, self._relay_timeout)

    async def check(self, answer: httpx.Response) -> None:
        if (status := answer.status_code) in (401, 403):  # such an answer may quote part of the key
            raise EngineError(f"answered {status}; check EARLYFILL_BACKEND_KEY", status)
        if not answer.is_success:
            raise EngineError(f"answered {status}", status, self._detail(await answer.aread()))

    def redacted(self, data: bytes) -> bytes:
        return data.replace(self._key.encode(), b"[key]") if self._key else data

    async def ping(self) -> None:
        """Raises only if nothing is listening. A busy engine may answer late, or with an error."""
        with self._failures(), suppress(httpx.ReadTimeout, httpx.ReadError, httpx.ProtocolError):
            await self._client.head("", timeout=1)

    async def close(self) -> None:
        await self._client.aclose()

    @asynccontextmanager
    async def _answer(
        self,
        path: str,
        body: Mapping[str, Any] | None,
        headers: Mapping[str, str] | None,
        timeout: httpx.Timeout,
    ) -> AsyncIterator[httpx.Response]:
        method, content = "GET", None
        if body is not None:
            method, content = "POST", to_json(body)
            headers = {"Content-Type": "application/json", **(headers or {})}
        with self._failures():
            request = self._client.build_request(
                method, self._url(path), content=content, headers=headers, timeout=timeout
            )
            try:
                answer = await self._client.send(request, stream=True)
            except (httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError):
                # llama-server closes a connection after a stream, maybe just as we reuse it.
                answer = await self._client.send(request, stream=True)
            async with aclosing(answer):
                yield answer

    def _event(self, data: bytes) -> Any:
        event = json.loads(data)
        if event.get("error"):
            raise EngineError("reported an error", detail=self._detail(to_json(event["error"])))
        return event

    def _detail(self, data: bytes) -> str:
        return self.redacted(data).decode(errors="replace")[:500]

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except (httpx.ConnectError, httpx.ConnectTimeout):
            raise EngineError("can't be reached") from None
        except httpx.TimeoutException:
            raise EngineError("was silent for too long") from None
        except httpx.HTTPError as error:
            raise EngineError(f"broke off ({type(error).__name__})") from None
        except ValueError:
            raise EngineError("didn't answer in JSON") from None
