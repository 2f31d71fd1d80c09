"""This module starts a llama-server of our own on loopback."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from .loopback import find_program, free_port, running


class LlamaServer(NamedTuple):
    url: str
    process: subprocess.Popen[bytes]


@contextmanager
def start_llama_server(gguf: Path | None, *flags: str) -> Iterator[LlamaServer]:
    """Run llama-server on a GGUF file, or as a router if no file is given."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [find_program("llama-server"), *(["--model", str(gguf)] if gguf else []), *flags]
    with running(
        [*command, "--host", "127.0.0.1", "--port", str(port)], f"{url}/health"
    ) as process:
        yield LlamaServer(url, process)


def widen(gguf: Path, target: Path) -> Path:
    """Convert a GGUF file to float32, which is far faster without vector instructions."""
    command = [find_program("llama-quantize"), str(gguf), str(target), "f32"]
    subprocess.run(command, check=True, capture_output=True)
    return target
