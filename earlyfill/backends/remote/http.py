"""HTTP to one engine, with every way of failing turned into an EngineError."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Collection, Iterator, Mapping
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from functools import cache
from typing import Any

import httpx
from pydantic_core import to_json

from ...openai_format import EventSplitter, Json
from ...settings import Settings
from .errors import EngineError, classify

_CONNECT_SECONDS = 3
_RELAY_SECONDS = 600  # as OpenAI's own clients wait: an answer that isn't streamed is long silent


class Http:
    def __init__(self, url: str, settings: Settings) -> None:
        url = url.rstrip("/")
        address = httpx.URL(url if settings.backend == "openai" else url.removesuffix("/v1"))
        self.name = address.netloc.decode()  # without any password
        self.has_path = address.path not in ("", "/")
        self._key = settings.backend_key.get_secret_value().strip() if settings.backend_key else ""
        is_given = "backend_timeout" in settings.model_fields_set
        self.seconds = settings.backend_timeout
        self.relay_seconds = self.seconds if is_given else _RELAY_SECONDS
        self.removed = {name for name, value in settings.backend_options.items() if value is None}
        # Parsing an address takes a tenth of all that a relayed request costs.
        self._url = cache(lambda path: self._client.build_request("GET", path).url)
        self._client = httpx.AsyncClient(
            base_url=address,
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            # Its read timeout would be no use, since comments and pings count as reading.
            timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),
            # Below the five seconds after which most engines close an idle connection.
            limits=httpx.Limits(max_connections=None, keepalive_expiry=4),
            trust_env=address.scheme == "https",  # unsent text never goes to a proxy in the clear
        )

    async def text(
        self,
        path: str,
        body: Json | None = None,
        headers: Mapping[str, str] | None = None,
        loads_model: bool = False,
    ) -> str:
        """A GET, or with a body a POST. Loading has no time limit, as hanging up aborts it."""
        with self.failures():
            limit = asyncio.timeout(None if loads_model else self.seconds)
            async with limit, self.answer(path, body, headers) as answer:
                await self.check(answer, body)
                await answer.aread()
                return answer.text

    async def json(
        self,
        path: str,
        body: Json | None = None,
        headers: Mapping[str, str] | None = None,
        loads_model: bool = False,
    ) -> Any:
        with self.failures():
            return json.loads(await self.text(path, body, headers, loads_model))

    async def events(
        self, path: str, body: Json, headers: Mapping[str, str]
    ) -> AsyncGenerator[Any]:
        """The objects in server-sent events or JSON lines, and None for a closing `[DONE]`."""
        async with self.answer(path, body, headers) as answer:
            await self.check(answer, body)
            splitter = EventSplitter()
            async for chunk in answer.aiter_bytes():
                for data in splitter.push(chunk):
                    yield self.check_event(json.loads(data), body)
            for data in splitter.push(b"\n"):
                yield self.check_event(json.loads(data), body)
            if splitter.is_done:
                yield None

    @asynccontextmanager
    async def answer(
        self, path: str, body: Json | None, headers: Mapping[str, str] | None
    ) -> AsyncIterator[httpx.Response]:
        """Whatever its status, and however long it takes. Leaving early hangs up."""
        method, content = "GET", None
        if body is not None:
            method, content = "POST", to_json(without(self.removed, body))
            headers = {"Content-Type": "application/json", **(headers or {})}
        with self.failures():
            request = self._client.build_request(
                method, self._url(path), content=content, headers=headers
            )
            try:
                answer = await self._client.send(request, stream=True)
            except (httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError):
                # llama-server closes a connection after a stream, maybe just as we reuse it.
                answer = await self._client.send(request, stream=True)
            async with aclosing(answer):
                yield answer

    async def check(self, answer: httpx.Response, sent: Json | None) -> None:
        if not answer.is_success:
            raise self._error(answer.status_code, await answer.aread(), sent, answer.headers)

    def check_event(self, event: Json, sent: Json) -> Json:
        """Once an engine streams, it can report an error only as an event."""
        if error := event.get("error") or (event.get("object") == "error" and event):
            code = error.get("code") if isinstance(error, dict) else None
            raise self._error(code if code in range(400, 600) else None, to_json(error), sent, {})
        return event

    def redacted(self, data: bytes) -> bytes:
        return data.replace(self._key.encode(), b"[key]") if self._key else data

    async def ping(self) -> None:
        """Raises only if nothing is listening. A busy engine may answer late, or with an error."""
        with self.failures(), suppress(httpx.ReadTimeout, httpx.ReadError, httpx.ProtocolError):
            await self._client.head("", timeout=1)

    async def close(self) -> None:
        await self._client.aclose()

    @contextmanager
    def failures(self) -> Iterator[None]:
        try:
            yield
        except (httpx.ConnectError, httpx.ConnectTimeout):
            raise EngineError("can't be reached", "down") from None
        except (httpx.TimeoutException, TimeoutError):
            raise EngineError("was silent for too long", "down") from None
        except httpx.HTTPError as error:
            raise EngineError(f"broke off ({type(error).__name__})", "down") from None
        except ValueError:
            raise EngineError("didn't answer in JSON") from None

    def _error(
        self, status: int | None, data: bytes, sent: Json | None, headers: Mapping[str, str]
    ) -> EngineError:
        detail = self.redacted(data).decode(errors="replace")[:500]
        return classify(status, detail, without(self.removed, sent or {}), headers)


def without(names: Collection[str], body: Json) -> Json:
    return {name: value for name, value in body.items() if name not in names}
