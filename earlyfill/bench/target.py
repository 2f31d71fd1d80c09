"""This module reaches the server under test, which is already running or started for the run."""

import os
import subprocess
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import httpx
import websockets
from prometheus_client.parser import text_string_to_metric_families

from ..client import Client, connect
from ..errors import SetupError
from ..protocol import Mode, Options


@dataclass(frozen=True)
class Target:
    base: str  # http or https, with no trailing slash
    relay_port: int | None = None  # on loopback, if WebSockets go through one

    @classmethod
    def at(cls, url: str) -> "Target":
        """Make a target from the server's address, or from that of its WebSocket."""
        scheme, _, rest = url.rpartition("://")
        secure = scheme in ("https", "wss")
        return cls(f"{'https' if secure else 'http'}://{rest.rstrip('/').removesuffix('/ws')}")

    @property
    def socket_url(self) -> str:
        return f"ws{self.base.removeprefix('http')}/ws"

    def connect(
        self, mode: Mode | None, options: Options | None = None, **arguments: Any
    ) -> AbstractAsyncContextManager[Client]:
        token = os.environ.get("EARLYFILL_TOKEN")
        if self.relay_port:  # the URL still gives the Host, and the name for TLS
            arguments |= {"host": "127.0.0.1", "port": self.relay_port}
        return connect(
            self.socket_url, token=token, mode=mode, options=options, proxy=None, **arguments
        )

    async def metric(self, name: str, **labels: str) -> float | None:
        """Return a metric summed over its other labels, or None if the server doesn't give it."""
        return (await self.metrics([name], **labels)).get(name)

    async def metrics(self, names: Collection[str], **labels: str) -> dict[str, float]:
        key = os.environ.get("EARLYFILL_METRICS_KEY")
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        try:
            async with httpx.AsyncClient(trust_env=False, headers=headers) as http:
                text = (await http.get(f"{self.base}/metrics")).raise_for_status().text
            families = list(text_string_to_metric_families(text))
        except (httpx.HTTPError, ValueError):
            return {}
        totals: dict[str, float] = {}
        for each in (sample for family in families for sample in family.samples):
            if each.name in names and labels.items() <= each.labels.items():
                totals[each.name] = totals.get(each.name, 0) + each.value
        return totals


@contextmanager
def reaching(target: Target) -> Iterator[None]:
    """Turn a failed or lost connection into a SetupError that explains it."""
    try:
        yield
    except (OSError, websockets.WebSocketException) as error:
        raise SetupError(f"Can't reach earlyfill at {target.socket_url}: {error}") from None


@contextmanager
def start_server(flags: Sequence[str]) -> Iterator[Target]:
    """Run `earlyfill serve` in a process of its own, on a free loopback port."""
    command = [sys.executable, "-m", "earlyfill", "serve", "--host=127.0.0.1", "--port=0"]
    command += [
        "--store=memory",
        "--log-level=warning",
        "--log-format=text",
        "--shutdown-seconds=0",
        *flags,
    ]
    environment = {**os.environ, "EARLYFILL_AUTH_SECRET": "", "EARLYFILL_API_KEY": ""}  # no token
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            assert server.stdout
            announcement = next((line for line in server.stdout if line.startswith("Serving")), "")
            if not announcement:
                raise SetupError("The server didn't start.")
            yield Target.at(announcement.split()[-1])
        finally:
            server.terminate()
