import subprocess

import pytest

from benchmarks.ollama import start_ollama
from tests.support.models import REAL_MODEL
from tests.support.programs import find_program, llama_server
from tests.support.stand_in import stand_in


@pytest.fixture(scope="session")
def ollama():
    with start_ollama(find_program("ollama")) as server:
        server.create("smol", REAL_MODEL, "float16")
        yield server


@pytest.fixture(scope="session")
def gguf(ollama, tmp_path_factory):
    """In float32, which a llama-server without vector instructions runs far faster."""
    path = tmp_path_factory.mktemp("gguf") / "smol.gguf"
    command = [find_program("llama-quantize"), ollama.gguf("smol"), path, "f32"]
    subprocess.run(command, check=True, capture_output=True)
    return path


@pytest.fixture(scope="session")
def llama(gguf):
    with llama_server(gguf) as process:
        yield process


@pytest.fixture
async def engine():
    async with stand_in() as engine:
        yield engine
