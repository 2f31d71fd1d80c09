"""What the first release stored still opens. It wrote the files beside this one."""

import hashlib
import json
import sqlite3
import zlib
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import redis
import torch
from safetensors.numpy import save_file

from benchmarks.run import Run
from earlyfill.engine.runners.interface import Chunk
from earlyfill.engine.runners.kernel_runner import KernelRunner
from earlyfill.engine.runners.kernels.from_transformers import pack
from earlyfill.engine.runners.kernels.vectors import WIDTH
from earlyfill.engine.runners.transformers_runner import TransformersRunner
from tests.support.models import Reference, save_tiny_model
from tests.support.servers import SECRET, ask, serve, token

HERE = Path(__file__).parent
SESSION, CONVERSATION = "a-released-session", "96be91005e4e6941eacb1a9d1ca07612"
TEXTS = ["When do you open? 🙂", "And on Sundays?"]
REPLY = "Paris \u2028is numb"
CONTEXT = "We open at seven.\n\n"
HISTORY = [CONTEXT + TEXTS[0], REPLY, CONTEXT + TEXTS[1], REPLY]


@pytest.fixture
def database(tmp_path):
    with closing(sqlite3.connect(tmp_path / "released.db")) as db:
        db.executescript((HERE / "conversations.sql").read_text(encoding="utf-8"))
    return str(tmp_path / "released.db")


@pytest.fixture
def hashes(redis_url):
    with redis.from_url(redis_url) as client:
        for key, fields in json.loads((HERE / "redis.json").read_bytes()).items():
            client.hset(key, mapping=fields)
    return redis_url


def resume(server):
    return server.connect(session=SESSION, token=token("ann", tenant="shop"))


@pytest.mark.parametrize("kind", ["database", "hashes"])
async def test_a_stored_conversation_opens_whole_and_goes_on(tiny, reference, kind, request):
    store = request.getfixturevalue(kind)
    async with serve(tiny, store=store, auth_secret=SECRET, max_tokens=8) as server:
        async with resume(server) as chat:
            turns = [(each.text, each.reply, each.reason) for each in chat.ready.history]
            assert turns == [(text, REPLY, "length") for text in TEXTS]
            again = await chat.submit(TEXTS[0], id="first")
            stats = (await again.done()).stats
            assert (again.reasoning, stats.first_token_ms > 10) == ("Let me think", True)
            assert (stats.prompt_tokens, stats.prefill_ms, stats.adoption) == (45, None, "none")
            done = await ask(chat, "why")
        async with resume(server) as chat:
            assert len(chat.ready.history) == 3
    assert done.text == reference.reply(*HISTORY, "why", max_tokens=8)


@pytest.mark.parametrize("kind", ["database", "hashes"])
async def test_a_stored_conversation_is_listed_for_its_user(tiny, kind, request):
    ann = token("ann", tenant="shop")
    async with serve(tiny, store=request.getfixturevalue(kind), auth_secret=SECRET) as server:
        async with server.raw(token=ann) as wire:
            await wire.send("list", id="1")
            (listed,) = (await wire.receive())["conversations"]
        async with server.connect(session=listed["session"], token=ann) as chat:
            assert [listed["title"], chat.ready.history[1].text] == TEXTS


def as_rows(layers, length):
    """Through transformers: for each position, every layer's keys and then its values."""
    return np.hstack([each.swapaxes(0, 1).reshape(length, -1) for pair in layers for each in pair])


def as_pages(layers, length):
    """On the kernels: pages of 32 positions, with keys and values in panels of one vector."""
    cache = np.array(layers).swapaxes(1, 2)  # [layer, head, keys or values, position, dimension]
    cache = np.pad(cache, [(0, 0)] * 3 + [(0, -length % 32), (0, -cache.shape[-1] % WIDTH)])
    pages = []
    for page in np.split(cache.reshape(-1, *cache.shape[2:]), cache.shape[3] // 32, axis=2):
        panels = []
        for keys, values in page:
            panels += [each.T for each in np.split(keys, 32 // WIDTH)]
            panels += np.split(values, values.shape[1] // WIDTH, axis=1)
        pages.append(np.concatenate([panel.ravel() for panel in panels]))
    return np.stack(pages)


@pytest.mark.parametrize(
    ("family", "runner", "layout"),
    [
        ("llama", lambda model: KernelRunner(pack(model), 2), as_pages),
        ("gpt2", TransformersRunner, as_rows),
    ],
)
async def test_a_cache_file_of_format_1_is_used(tmp_path, database, family, runner, layout):
    """Its bits depend on the processor, so it is written here, by the format's rules."""
    model = save_tiny_model(tmp_path / "model", family)
    reference = Reference(model)
    tokens = reference.prompt(*HISTORY[:3])
    with torch.no_grad():
        computed = reference.model(torch.tensor([tokens]), use_cache=True)
    cache = next(each for each in computed.values() if hasattr(each, "layers"))
    layers = [(each.keys[0].numpy(), each.values[0].numpy()) for each in cache.layers]
    tensors = {
        "tokens": np.array(tokens, np.int64),
        "cache": np.ascontiguousarray(layout(layers, len(tokens))),
    }
    runner = runner(Reference(model).model)
    (logits,) = runner.run([Chunk(runner.new_cache(), 0, range(8), [7])])
    label = {
        "earlyfill": "1",
        "model": hashlib.sha256(np.asarray(logits).tobytes()).hexdigest(),
        "conversation": CONVERSATION,
        "crc32": str(zlib.crc32(tensors["cache"], zlib.crc32(tensors["tokens"]))),
    }
    save_file(tensors, tmp_path / f"{CONVERSATION}.kv", label)

    settings = {"store": database, "cache_dir": tmp_path, "auth_secret": SECRET, "max_tokens": 8}
    async with serve(model, **settings) as server, resume(server) as chat:
        done = await ask(chat, "why")
    assert done.stats.reused_tokens == len(tokens)
    assert done.text == reference.reply(*HISTORY, "why", max_tokens=8)


def test_a_bench_report_of_version_1_opens():
    report = Run(None, None, HERE).saved("bench")
    assert report.version == 1
    assert report.modes["draft"].turns[0].stats.wasted_tokens == 20
