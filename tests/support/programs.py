"""Other people's programs, started on loopback."""

import os
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from benchmarks.llama_server import start_llama_server
from benchmarks.loopback import free_port


def find_program(*names):
    """The path of the first that is installed. With none, a test skips, but in CI it fails."""
    for name in names:
        if path := shutil.which(name):
            return path
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no {names[0]} on the PATH")


@contextmanager
def running(command, port, **options):
    """From when it listens on the port."""
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, **options) as process:
        try:
            while process.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.05)
            assert process.poll() is None, f"{command[0]} didn't start"
            yield process
        finally:
            process.terminate()


@contextmanager
def redis_server(folder, *flags):
    port = free_port()
    (folder := folder / f"redis-{port}").mkdir()
    flags = [*flags, "--bind", "127.0.0.1", "--port", str(port), "--dir", str(folder)]
    flags += [] if "--sentinel" in flags else ["--save", "", "--repl-diskless-sync-delay", "0"]
    with running([find_program("redis-server"), *flags], port):
        yield f"redis://127.0.0.1:{port}"


def llama_server(gguf, *flags):
    find_program("llama-server")
    return start_llama_server(gguf, "-c", "2048", "-np", "2", "-t", "1", *flags)


def copy_example(name, folder, ports):
    """With each port replaced: by the one that it maps to, else by a free one. Returns those."""
    left_out = shutil.ignore_patterns("node_modules", "dist", "*.tgz", "__pycache__")
    shutil.copytree(
        Path(__file__).parents[2] / "examples" / name, folder, ignore=left_out, dirs_exist_ok=True
    )
    free = {str(port): ports[port] if isinstance(ports, dict) else free_port() for port in ports}
    for path in filter(Path.is_file, folder.iterdir()):
        path.write_text(
            re.sub(r"\b\d{4}\b", lambda port: str(free.get(port[0], port[0])), path.read_text())
        )
    return list(free.values())


def with_our_programs():
    """An environment in which `earlyfill` and `python` are this installation's."""
    return os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
