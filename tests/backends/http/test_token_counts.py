"""Real engines compute no more through earlyfill, and count tokens as the simulated one does."""

import random

import httpx
import pytest

from benchmarks.cache_models import FAMILIES, write_model
from benchmarks.llama_server import start_llama_server
from benchmarks.never_slower import run_session
from benchmarks.ollama import start_ollama
from benchmarks.ollama_shim import MODEL
from tests.support.programs import find_program
from tests.support.simulated_engine import SimulatedEngine, Slot


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    find_program("llama-server")
    folder = tmp_path_factory.mktemp("models")
    return {kind: write_model(kind, folder, layers=6, heads=1) for kind in FAMILIES}


@pytest.fixture(scope="module")
def logging_ollama():
    find_program("ollama")
    with start_ollama(OLLAMA_DEBUG="1", OLLAMA_FLASH_ATTENTION="0") as ollama:
        yield ollama


@pytest.mark.parametrize("slots", [1, 4])
@pytest.mark.parametrize("kind", FAMILIES)
async def test_the_simulated_engine_reuses_what_a_real_one_does(models, kind, slots):
    def words(count):
        return [rng.randrange(300, 3000) for _ in range(count)]

    rng, simulated = random.Random(kind), SimulatedEngine([Slot(kind) for _ in range(slots)])
    one, other = words(1300), words(1000)
    # A follow-up, an edit, a title, a return, a short piece that hides the chat, and another chat.
    prompts = [one, one + (more := words(40)), one + more[:20] + words(9), words(30)]
    prompts += [
        one + more,
        other,
        one[:90],
        one + words(9),
        other + words(5),
    ]
    flags = ["-t", "1", "-c", "8192", *(["-np", "1"] if slots == 1 else [])]
    with start_llama_server(models[kind], *flags) as llama:
        async with httpx.AsyncClient(base_url=llama.url, trust_env=False, timeout=None) as http:
            asked = (http.post("/completion", json={"prompt": p, "n_predict": 1}) for p in prompts)
            real = [(await each).json()["timings"]["cache_n"] for each in asked]
    ours = [[each async for each in simulated.run(prompt, 1)][-1]["cache_n"] for prompt in prompts]
    assert ours == pytest.approx(real, abs=5)  # builds differ in the last checkpoint


@pytest.mark.parametrize(
    ("engine", "kind", "name", "habits"),
    [
        ("llama-server -np 1", "plain", "a follow-up after a title", {"sends_hints": False}),
        ("llama-server -np 1", "plain", "two chats in turn", {}),
        ("llama-server", "hybrid", "a long deletion", {}),
        ("current Ollama", "hybrid", "a cold start", {}),
        ("Ollama 0.24", "plain", "a resumed agent", {}),
        ("Ollama 0.24", "hybrid", "a cold start", {}),
    ],
)
async def test_a_session_computes_little_more_than_on_the_engine_alone(
    models, logging_ollama, engine, kind, name, habits
):
    logging_ollama.add(MODEL, models[kind])
    case = engine, kind, models[kind], logging_ollama, name
    _, alone = await run_session(*case, "directly", "-t", "1", typing_seconds=0.01, **habits)
    _, through = await run_session(*case, "through", "-t", "1", typing_seconds=2, **habits)
    # The text itself. On older builds, each of its 12 warm-ups also goes back up to 64 tokens.
    deleted = (650 + 12 * 64) * (name == "a long deletion")
    assert 2000 < through <= 1.1 * alone + deleted
