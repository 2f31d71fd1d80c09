"""This module starts an Ollama of our own on loopback, with a Hugging Face model's weights."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

from .loopback import find_program, free_port, running


@dataclass(frozen=True)
class Ollama:
    program: str
    url: str
    folder: Path

    @property
    def environment(self) -> dict[str, str]:
        private = {"HOME": str(self.folder), "OLLAMA_MODELS": str(self.folder / "models")}
        return {**os.environ, **private, "OLLAMA_HOST": self.url, "OLLAMA_NO_CLOUD": "1"}

    def create(self, name: str, model: str, dtype: str, quantize: str = "") -> None:
        """Add a model to Ollama, which converts it and keeps its type unless it quantises."""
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
            command = [self.program, "create", name, *(["--quantize", quantize] * bool(quantize))]
            subprocess.run(command, cwd=copy, env=self.environment, check=True, capture_output=True)

    def gguf(self, name: str) -> Path:
        """Return the path of the converted model, which llama-server can run too."""
        shown = httpx.post(f"{self.url}/api/show", json={"model": name}, trust_env=False).json()
        lines = shown["modelfile"].splitlines()
        return Path(next(line for line in lines if line.startswith("FROM ")).removeprefix("FROM "))


@contextmanager
def start_ollama() -> Iterator[Ollama]:
    with TemporaryDirectory() as folder:
        ollama = Ollama(find_program("ollama"), f"http://127.0.0.1:{free_port()}", Path(folder))
        with running([ollama.program, "serve"], ollama.url, env=ollama.environment):
            yield ollama
