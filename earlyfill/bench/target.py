"""The server under test: one that is already running, or one started for the run."""

import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import httpx
import websockets
from prometheus_client.parser import text_string_to_metric_families

from ..errors import SetupError


@dataclass(frozen=True)
class Target:
    base: str  # http or https, with no trailing slash

    @classmethod
    def at(cls, url: str) -> "Target":
        """From the server's address, or that of its WebSocket."""
        scheme, _, rest = url.rpartition("://")
        secure = scheme in ("https", "wss")
        return cls(f"{'https' if secure else 'http'}://{rest.rstrip('/').removesuffix('/ws')}")

    @property
    def socket_url(self) -> str:
        return f"ws{self.base.removeprefix('http')}/ws"

    async def cpu_seconds(self) -> float | None:
        """None if the server doesn't tell us."""
        try:
            async with httpx.AsyncClient(trust_env=False) as http:
                text = (await http.get(f"{self.base}/metrics")).raise_for_status().text
            families = {family.name: family for family in text_string_to_metric_families(text)}
            return families["process_cpu_seconds"].samples[0].value
        except (httpx.HTTPError, KeyError, ValueError):
            return None


@contextmanager
def reaching(target: Target) -> Iterator[None]:
    """Explains a failed or lost connection."""
    try:
        yield
    except (OSError, websockets.WebSocketException) as error:
        raise SetupError(f"Can't reach earlyfill at {target.socket_url}: {error}") from None


@contextmanager
def start_server(flags: Sequence[str]) -> Iterator[Target]:
    """Run `earlyfill serve` in a process of its own, on a free loopback port."""
    command = [sys.executable, "-m", "earlyfill", "serve", "--host=127.0.0.1", "--port=0", *flags]
    # SIGTERM would otherwise skip the clean-up below, and leave the server running.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            announcement = next((line for line in server.stdout if line.startswith("Serving")), "")
            if not announcement:
                raise SetupError("The server didn't start.")
            yield Target.at(announcement.split()[-1])
        finally:
            server.terminate()
            signal.signal(signal.SIGTERM, previous)
