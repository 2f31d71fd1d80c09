"""This module runs third-party servers on loopback."""

import shutil
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx

from earlyfill.errors import SetupError


def find_program(name: str) -> str:
    if path := shutil.which(name):
        return path
    raise SetupError(f"There is no {name} on the PATH.")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port: int = probe.getsockname()[1]
        return port


@contextmanager
def running(
    command: Sequence[str | Path], ready_url: str, **options: Any
) -> Iterator[subprocess.Popen[bytes]]:
    """Run a command for the length of the block, which starts once `ready_url` reports success."""
    options = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL) | options
    with subprocess.Popen(command, **options) as process:
        try:
            while not _answers(ready_url):
                if process.poll() is not None:
                    raise SetupError(f"{command[0]} didn't start.")
                time.sleep(0.02)
            yield process
        finally:
            process.terminate()


def _answers(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False, verify=False).is_success
    return False
