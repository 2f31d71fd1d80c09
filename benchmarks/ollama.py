"""An Ollama server of our own, on loopback, with a Hugging Face model's weights."""

import os
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port: int = probe.getsockname()[1]
        return port


def wait_until_up(url: str, process: subprocess.Popen[bytes]) -> None:
    while process.poll() is None:
        with suppress(httpx.TransportError):
            if httpx.get(url, trust_env=False).is_success:
                return
        time.sleep(0.1)
    raise RuntimeError(f"The server for {url} didn't start.")


@dataclass(frozen=True)
class Ollama:
    program: str
    url: str
    folder: Path

    @property
    def environment(self) -> dict[str, str]:
        private = {"HOME": str(self.folder), "OLLAMA_MODELS": str(self.folder / "models")}
        return {**os.environ, **private, "OLLAMA_HOST": self.url, "OLLAMA_NO_CLOUD": "1"}

    def create(self, name: str, model: str, dtype: str) -> None:
        """Ollama converts the weights itself, and keeps their type."""
        source = Path(snapshot_download(model, allow_patterns=["*.json", "model*.safetensors"]))
        with TemporaryDirectory(dir=self.folder) as copy:
            for path in source.glob("*.json"):
                shutil.copy(path, copy)
            for path in source.glob("model*.safetensors"):
                tensors = {
                    key: each.to(getattr(torch, dtype)) for key, each in load_file(path).items()
                }
                save_file(tensors, Path(copy, path.name))
            Path(copy, "Modelfile").write_text("FROM .\n")
            command = [self.program, "create", name]
            subprocess.run(command, cwd=copy, env=self.environment, check=True, capture_output=True)

    def gguf(self, name: str) -> Path:
        """The converted file, which llama-server can run too."""
        shown = httpx.post(f"{self.url}/api/show", json={"model": name}, trust_env=False).json()
        lines = shown["modelfile"].splitlines()
        return Path(next(line for line in lines if line.startswith("FROM ")).removeprefix("FROM "))


@contextmanager
def start_ollama(program: str) -> Iterator[Ollama]:
    with TemporaryDirectory() as folder:
        ollama = Ollama(program, f"http://127.0.0.1:{free_port()}", Path(folder))
        quiet = subprocess.DEVNULL
        command = [program, "serve"]
        with subprocess.Popen(
            command, env=ollama.environment, stdout=quiet, stderr=quiet
        ) as server:
            try:
                wait_until_up(ollama.url, server)
                yield ollama
            finally:
                server.terminate()
