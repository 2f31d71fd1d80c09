import pytest

from benchmarks.llama_server import widen
from benchmarks.ollama import start_ollama
from tests.support.models import REAL_MODEL
from tests.support.programs import find_program, llama_server
from tests.support.scripted import scripted
from tests.support.stand_in import stand_in


@pytest.fixture(scope="session")
def ollama():
    find_program("ollama")
    with start_ollama() as server:
        server.create("smol", REAL_MODEL, "float16")
        yield server


@pytest.fixture(scope="session")
def gguf(ollama, tmp_path_factory):
    find_program("llama-quantize")
    return widen(ollama.gguf("smol"), tmp_path_factory.mktemp("gguf") / "smol.gguf")


@pytest.fixture(scope="session")
def llama(gguf):
    with llama_server(gguf) as server:
        yield server


@pytest.fixture
async def engine():
    async with stand_in() as engine:
        yield engine


@pytest.fixture
async def service():
    async with scripted() as service:
        yield service
