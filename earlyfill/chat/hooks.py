"""Each of the application's hooks is an async function, or a URL that is wrapped as one."""

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import httpx

from ..errors import EarlyfillError, SetupError
from ..settings import Settings
from ..text import JSON_BYTES_PER_CHAR, well_formed

log = logging.getLogger(__name__)

HookEvent: TypeAlias = dict[str, Any]
Hook: TypeAlias = Callable[[HookEvent], Awaitable[Any]]


@dataclass
class Hooks:
    """Only `context` ever sees unsent text."""

    settings: Settings
    context: Hook | None = None
    check_submit: Hook | None = None
    on_turn: Hook | None = None
    _http: httpx.AsyncClient | None = None
    _reports: set[asyncio.Task[None]] = field(default_factory=set)

    def __post_init__(self) -> None:
        context_url, turn_url = self.settings.context_url, self.settings.turn_url
        if (context_url and self.context) or (turn_url and self.on_turn):
            raise SetupError("Give a hook as a function or as a URL, not both.")
        self.context = self._posting_to(context_url) if context_url else self.context
        self.on_turn = self._posting_to(turn_url) if turn_url else self.on_turn

    async def retrieve(self, event: HookEvent) -> str:
        """This raises only `context_error`, whose cause is left for the caller to log or not."""
        assert self.context
        try:
            async with asyncio.timeout(self.settings.hook_timeout):
                answer = await self.context(event)
            answer = json.loads(answer) if isinstance(answer, bytes) else answer
            context = answer["context"] if isinstance(answer, dict) else answer
            if not isinstance(context, str):
                raise TypeError("the context isn't a string")
            if len(context) > self.settings.context_chars:
                raise ValueError("the context is over --context-chars")
            return well_formed(context)
        except Exception as error:
            advice = "The documents for this message couldn't be fetched. Send it again."
            raise EarlyfillError("context_error", advice) from error

    async def check(self, event: HookEvent) -> None:
        if self.check_submit:
            async with asyncio.timeout(self.settings.hook_timeout):
                if refusal := await self.check_submit(event):
                    raise EarlyfillError("forbidden", str(refusal))

    def report_turn(self, event: HookEvent) -> None:
        if self.on_turn:
            report = asyncio.create_task(self._report(self.on_turn, event))
            self._reports.add(report)
            report.add_done_callback(self._reports.discard)

    async def close(self) -> None:
        await asyncio.gather(*self._reports)
        if self._http:
            await self._http.aclose()

    async def _report(self, hook: Hook, event: HookEvent) -> None:
        try:
            async with asyncio.timeout(self.settings.hook_timeout):
                await hook(event)
        except Exception as error:
            log.warning("The turn hook failed: %r", error)

    def _posting_to(self, url: str) -> Hook:
        key = self.settings.hook_key
        http = self._http = self._http or httpx.AsyncClient(
            headers={"Authorization": f"Bearer {key.get_secret_value().strip()}"} if key else {},
            timeout=None,  # the callers limit the whole call
            limits=httpx.Limits(max_connections=None, keepalive_expiry=1),
            trust_env=False,
        )

        async def post(event: HookEvent) -> bytes:
            body = b""
            async with http.stream("POST", url, json=event) as answer:
                if not answer.is_success:
                    raise ValueError(f"it answered {answer.status_code}")
                async for chunk in answer.aiter_bytes():
                    body += chunk
                    if len(body) > JSON_BYTES_PER_CHAR * self.settings.context_chars + 1024:
                        raise ValueError("its answer is over --context-chars")
            return body

        return post
