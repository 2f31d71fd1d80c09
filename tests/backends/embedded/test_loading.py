import pytest
from transformers import GenerationConfig

from earlyfill import Settings, SetupError
from earlyfill.backends.embedded.backend import load_backend
from earlyfill.engine.sampler import Sampler
from earlyfill.metrics import Metrics
from tests.support.models import Reference, save_tiny_model
from tests.support.servers import ask, eventually, serve


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt2", {}),
        ("gemma2", {"sliding_window": 8}),
        ("gemma3_text", {"sliding_window": 8}),
        ("mistral", {"sliding_window": 8}),
        ("qwen2", {}),
        ("qwen3", {}),
        ("llama", {"hidden_act": "gelu"}),
    ],
)
async def test_other_families_roll_back(tmp_path, family, changes):
    folder = save_tiny_model(tmp_path, family, **changes)
    async with serve(folder, max_tokens=8) as server, server.connect() as chat:
        await chat.input("what is the university " * 5)
        await eventually(lambda: chat.status.prefilled_tokens >= 20)
        done = await ask(chat, "what is the universe")
    assert done.text == Reference(folder).reply("what is the universe", max_tokens=8)
    assert done.stats.wasted_tokens > 8


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        ({"family": "mamba"}, {"cache_dir": "caches"}, "--cache-dir"),
        ({"template": None}, {}, "give --chat-template"),
        ({"template": "{{ raise_exception('broken') }}"}, {}, "broken"),
        ({}, {"context_tokens": 5000}, "only 2048"),
        ({}, {"context_tokens": 64, "system": "why " * 100}, "leaves no room"),
        ({}, {"kv_memory": "1KiB"}, "--kv-memory has no room"),
        ({}, {"device": "abacus"}, "device abacus"),
    ],
)
def test_what_cannot_be_served_is_refused_in_one_line(tmp_path, changes, settings, message):
    folder = save_tiny_model(tmp_path, **changes)
    with pytest.raises(SetupError, match=message) as refusal:
        load_backend(Settings(model=folder, **settings), Metrics())
    assert "\n" not in str(refusal.value)


async def test_the_models_own_sampling_and_end_tokens_are_the_defaults(tmp_path):
    folder = save_tiny_model(tmp_path)
    defaults = GenerationConfig(
        do_sample=True, temperature=0.6, top_p=0.9, top_k=5, min_p=0.1, eos_token_id=[1, 7]
    )
    defaults.save_pretrained(folder)
    backend = load_backend(Settings(model=folder), Metrics())
    await backend.close()
    model = backend.model
    assert (model.sampler, model.end_tokens) == (Sampler(0.6, 0.9, top_k=5, min_p=0.1), {1, 7})


async def test_a_repetition_penalty_gives_generates_reply_with_a_draft_too(tmp_path, caplog):
    folder = save_tiny_model(tmp_path)
    plain = Reference(folder).reply("what is?", max_tokens=40)
    defaults = GenerationConfig(repetition_penalty=3.0, eos_token_id=1, num_beams=1)
    defaults.save_pretrained(folder)
    async with serve(folder, max_tokens=40) as server, server.connect() as chat:
        for text in ("what was?", "what is?"):
            await chat.input(text)
            await eventually(lambda: chat.status.drafted_tokens)
        done = await ask(chat, "what is?")
    assert done.text == Reference(folder).reply("what is?", max_tokens=40) != plain
    assert "Ignoring" not in caplog.text
