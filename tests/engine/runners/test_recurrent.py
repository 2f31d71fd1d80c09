"""Hybrid and recurrent models, whose rollbacks return to a checkpoint."""

import itertools
import random

import pytest
from transformers import AutoConfig

from earlyfill import Settings
from earlyfill.backends.embedded import backend
from earlyfill.engine.runners.checkpoints import MOST_CHECKPOINTS, Checkpoints
from earlyfill.engine.runners.choice import load_runner
from earlyfill.engine.scheduler import PassSizes
from tests.support.models import Reference, save_tiny_model
from tests.support.rig import Rig, User, converse
from tests.support.servers import ask, eventually, serve

FAMILIES = {
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba": {},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 16,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
}


@pytest.fixture(scope="module", params=FAMILIES)
def folder(request, tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("m"), request.param, **FAMILIES[request.param])


@pytest.mark.parametrize("seed", range(2))
def test_replies_equal_generate_after_any_edits(folder, seed):
    rng, config = random.Random(seed), AutoConfig.from_pretrained(folder)
    runner, _ = load_runner(Settings(model=folder, device="cpu"), config, threads=1)
    sizes = PassSizes(rng.randint(8, 70), speculative=rng.randint(4, 40), guessing=0, tile=1)
    rig = Rig(Reference(folder), sizes, runner)
    for _ in itertools.zip_longest(*(converse(User(rig), rng) for _ in range(2))):
        rig.engine.step()
    assert runner.has_checkpoints
    assert all(user.history for user in rig.users)


async def test_an_edit_keeps_most_of_a_paste_and_another_system_prompt_starts_anew(
    folder, monkeypatch
):
    # Checkpoints lie between passes, whose size would otherwise depend on the machine.
    monkeypatch.setattr(backend, "measure_pass_sizes", lambda *_: PassSizes(guessing=0, tile=1))
    paste, reference = "what is the university " * 40, Reference(folder)
    systems = iter([None, "the"])

    async def system_prompt(_):
        return next(systems)

    hooks = {"system_prompt": system_prompt}
    async with serve(folder, hooks=hooks, mode="prefill", max_tokens=6) as server:
        async with server.connect() as chat:
            for text in (paste, f"{paste}why is "):
                await chat.input(text)
                await eventually(lambda text=text: chat.status.prefilled_chars == len(text))
            done = await ask(chat, f"{paste}what")
        async with server.connect() as chat:
            other = await ask(chat, "why")
    assert done.text == reference.reply(f"{paste}what", max_tokens=6)
    assert done.stats.prompt_tokens * 0.7 < done.stats.reused_tokens
    assert other.text == reference.reply("why", max_tokens=6, system="the")
    assert other.stats.reused_tokens == 0


def test_few_checkpoints_are_kept_and_they_are_closest_at_the_end():
    checkpoints = Checkpoints()
    for position in range(4, 1000, 4):
        checkpoints.add(position, position)
    kept = sorted(checkpoints.states)
    assert len(kept) == MOST_CHECKPOINTS
    assert kept[-2] >= 980
    assert kept[0] < 900
    assert checkpoints.rewind(kept[1] + 1) == (kept[1], kept[1])
    assert checkpoints.rewind(kept[0] - 1) == (0, None)
