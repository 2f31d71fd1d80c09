"""This module starts an Ollama of our own on loopback, with a Hugging Face model's weights."""

import json
import os
import shutil
import subprocess
import time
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

# This is ChatML with the tools after the system prompt. SmolLM2's own template takes no tools.
TOOLS_TEMPLATE = """<|im_start|>system
{{ .System }}{{ if .Tools }}

You may call these tools:
{{ range .Tools }}{{ . }}
{{ end }}{{ end }}<|im_end|>
{{ range .Messages }}{{ if ne .Role "system" }}<|im_start|>{{ .Role }}
{{ .Content }}{{ range .ToolCalls }}<tool_call>{"name": "{{ .Function.Name }}", \
"arguments": {{ .Function.Arguments }}}</tool_call>{{ end }}<|im_end|>
{{ end }}{{ end }}<|im_start|>assistant
"""


@dataclass(frozen=True)
class Ollama:
    program: str
    url: str
    folder: Path

    @property
    def environment(self) -> dict[str, str]:
        private = {"HOME": str(self.folder), "OLLAMA_MODELS": str(self.folder / "models")}
        return {**os.environ, **private, "OLLAMA_HOST": self.url, "OLLAMA_NO_CLOUD": "1"}

    @property
    def log(self) -> Path:
        return self.folder / "log"

    def add(self, name: str, gguf: Path) -> None:
        self.unload(name)  # one that has been replaced can't be unloaded by its name
        (self.folder / "Modelfile").write_text(f"FROM {gguf}\n")
        command = [self.program, "create", name]
        subprocess.run(
            command, cwd=self.folder, env=self.environment, check=True, capture_output=True
        )

    def create(
        self,
        name: str,
        model: str,
        dtype: str,
        quantize: str = "",
        template: str = "",
        context: int = 0,
    ) -> None:
        """Add a model to Ollama, which converts it and keeps its type unless it quantises."""
        source = Path(snapshot_download(model, allow_patterns=["*.json", "model*.safetensors"]))
        with TemporaryDirectory(dir=self.folder) as copy:
            for path in source.glob("*.json"):
                shutil.copy(path, copy)
            if context:  # Ollama allows no more than the model was trained for
                config = json.loads((source / "config.json").read_text())
                config["max_position_embeddings"] = context
                Path(copy, "config.json").unlink()
                Path(copy, "config.json").write_text(json.dumps(config))
            for path in source.glob("model*.safetensors"):
                tensors = {
                    key: each.to(getattr(torch, dtype)) for key, each in load_file(path).items()
                }
                save_file(tensors, Path(copy, path.name))
            Path(copy, "Modelfile").write_text(
                "FROM .\n" + f'TEMPLATE """{template}"""' * bool(template)
            )
            command = [self.program, "create", name, *(["--quantize", quantize] * bool(quantize))]
            subprocess.run(command, cwd=copy, env=self.environment, check=True, capture_output=True)

    def unload(self, name: str) -> None:
        with httpx.Client(base_url=self.url, trust_env=False, timeout=None) as http:
            http.post("/api/generate", json={"model": name, "keep_alive": 0})
            while any(
                each["name"].startswith(name) for each in http.get("/api/ps").json()["models"]
            ):
                time.sleep(0.05)

    def gguf(self, name: str) -> Path:
        """Return the path of the converted model, which llama-server can run too."""
        shown = httpx.post(f"{self.url}/api/show", json={"model": name}, trust_env=False).json()
        lines = shown["modelfile"].splitlines()
        return Path(next(line for line in lines if line.startswith("FROM ")).removeprefix("FROM "))


@contextmanager
def start_ollama(**variables: str) -> Iterator[Ollama]:
    with TemporaryDirectory() as folder:
        ollama = Ollama(find_program("ollama"), f"http://127.0.0.1:{free_port()}", Path(folder))
        command, environment = [ollama.program, "serve"], ollama.environment | variables
        with (
            ollama.log.open("wb") as log,
            running(command, ollama.url, env=environment, stderr=log),
        ):
            yield ollama
