"""This module compares one replica of the proxy with two, behind the example's nginx."""

import asyncio
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from earlyfill.bench.target import Target, start_server
from earlyfill.bench.traces import Trace

from .loopback import find_program, free_port, running
from .page import table
from .proxy import SERVICE_SECONDS, before_a_service, type_and_send
from .run import Run

_CONFIGURATION = Path(__file__).parents[1] / "examples" / "replicas" / "api.conf"


@contextmanager
def behind_nginx(replicas: Sequence[str]) -> Iterator[str]:
    """Run the example's nginx in front of these addresses, and yield its own."""
    port, servers = (
        free_port(),
        "".join(f"server {each.removeprefix('http://')};" for each in replicas),
    )
    text = re.sub(r"(server 127\S+;\s*)+", servers, _CONFIGURATION.read_text())
    with TemporaryDirectory() as folder:
        (path := Path(folder, "nginx.conf")).write_text(text.replace(":8000", f":{port}"))
        base = f"http://127.0.0.1:{port}"
        with running([find_program("nginx"), "-p", folder, "-c", path], f"{base}/metrics"):
            yield base


def measure(run: Run) -> str:
    rows, traces = [], run.held_out("click")
    for count in (1, 2):
        with before_a_service(SERVICE_SECONDS) as (url, first), ExitStack() as stack:
            flags = ["--api", "--backend=openai", f"--backend-url={url}", "--mode=draft"]
            servers = [first, *(stack.enter_context(start_server(flags)) for _ in range(count - 1))]
            with behind_nginx([each.base for each in servers]) as base:
                rows.append([count, *asyncio.run(_figures(base, servers, traces))])
    return table(
        ["replicas", "adopted", "extra requests for a message", "completions on each"], rows
    )


async def _figures(base: str, servers: list[Target], traces: list[Trace]) -> list[str]:
    hinted, _, _ = await type_and_send(base, traces)
    extra = sum([await each.metric("earlyfill_extra_requests_total") or 0 for each in servers])
    shares = [await each.metric("earlyfill_completions_total") or 0 for each in servers]
    return [
        f"{sum(each.outcome == 'draft' for each in hinted) / len(traces):.0%} of {len(traces)}",
        f"{extra / len(traces):.2f}",
        " and ".join(f"{each / sum(shares):.0%}" for each in shares),
    ]
