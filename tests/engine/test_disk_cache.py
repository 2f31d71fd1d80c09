import numpy as np
import pytest
from safetensors.numpy import load_file

from earlyfill.engine.runners.interface import Chunk
from earlyfill.engine.runners.kernel_runner import KernelRunner
from earlyfill.engine.runners.kernels.from_transformers import pack
from earlyfill.engine.runners.transformers_runner import TransformersRunner
from tests.support.models import Reference, save_tiny_model, tiny_model
from tests.support.servers import ask, eventually, serve

LONG = "what is the universe " * 10


@pytest.fixture
def stored(tmp_path):
    return {"store": str(tmp_path / "chats.db"), "cache_dir": tmp_path / "caches", "max_tokens": 8}


async def first_turn(model, settings):
    async with serve(model, **settings) as server, server.connect() as chat:
        return chat.ready.session, await ask(chat, LONG)


async def second_turn(model, settings, session):
    async with serve(model, **settings) as server, server.connect(session=session) as chat:
        return await ask(chat, "why")


@pytest.mark.parametrize("family", ["llama", "gpt2"])
async def test_a_cache_survives_a_restart(tmp_path, stored, family):
    model = save_tiny_model(tmp_path / "model", family)
    session, first = await first_turn(model, stored)
    second = await second_turn(model, stored, session)
    assert second.stats.reused_tokens >= first.stats.prompt_tokens
    assert second.text == Reference(model).reply(LONG, first.text, "why", max_tokens=8)


@pytest.mark.parametrize("fault", ["cut short", "one bit", "a pickle", "another model"])
async def test_a_bad_file_is_ignored(tiny, reference, tmp_path, stored, fault, caplog):
    other = save_tiny_model(tmp_path / "model", initializer_range=0.31)
    session, first = await first_turn(other if fault == "another model" else tiny, stored)
    (path,) = stored["cache_dir"].iterdir()
    data = path.read_bytes()
    flipped = data[:5000] + bytes([data[5000] ^ 64]) + data[5001:]
    path.write_bytes(
        {"cut short": data[:-9], "one bit": flipped, "a pickle": b"\x80\x04K\x01."}.get(fault, data)
    )
    second = await second_turn(tiny, stored, session)
    assert second.stats.reused_tokens < 30
    assert second.text == reference.reply(LONG, first.text, "why", max_tokens=8)
    assert "Ignoring the cache file" in caplog.text


@pytest.mark.parametrize("with_folder", [False, True])
async def test_an_evicted_cache_comes_back_as_its_user_types(tiny, stored, with_folder):
    settings = (stored if with_folder else {"max_tokens": 8}) | {"kv_memory": "192KiB"}
    async with serve(tiny, **settings) as server, server.connect() as chat:
        first = await ask(chat, LONG)
        while not server.metric("cache_evictions_total", kind="conversation"):
            async with server.connect() as other:
                await ask(other, LONG)
        await chat.input("why")
        await eventually(lambda: chat.status.prefilled_chars)
        stats = (await ask(chat, "why")).stats
        assert server.metric("cache_bytes") <= server.metric("cache_limit_bytes")
    assert stats.reused_tokens > first.stats.prompt_tokens
    assert (server.metric("cache_files_total", event="read") > 0) == with_folder


async def test_the_folder_stays_under_its_cap_and_spares_other_files(tiny, stored):
    folder = stored["cache_dir"]
    folder.mkdir()
    (folder / "notes.kv").write_text("mine")
    async with serve(tiny, **stored, cache_dir_size="300KiB") as server:
        for _ in range(8):
            async with server.connect() as chat:
                await ask(chat, LONG)
    assert 150_000 < sum(path.stat().st_size for path in folder.iterdir()) <= 300 * 1024
    assert (folder / "notes.kv").read_text() == "mine"


async def test_a_file_holds_no_unsent_text_and_goes_with_its_conversation(tiny, reference, stored):
    async with serve(tiny, **stored) as server, server.connect() as chat:
        await chat.input("why" + " secret" * 20)
        await eventually(lambda: chat.status.prefilled_tokens > 100)
        await ask(chat, "why")
        await eventually(lambda: server.metric("cache_files_total", event="written"))
        (path,) = stored["cache_dir"].iterdir()
        assert "secret" not in reference.tokenizer.decode(load_file(path)["tokens"])
        await chat.delete()
        await eventually(lambda: not path.exists())


async def test_a_folder_that_has_gone_costs_no_turn(tiny, stored):
    async with serve(tiny, **stored) as server, server.connect() as chat:
        stored["cache_dir"].rmdir()
        await ask(chat, "why")
        await eventually(lambda: server.metric("cache_files_total", event="failed"))
        assert (await ask(chat, "why")).text


@pytest.mark.parametrize("make", [lambda model: KernelRunner(pack(model), 2), TransformersRunner])
@pytest.mark.parametrize("length", [5, 32, 50])
def test_an_export_has_no_trace_of_later_positions_or_later_writes(make, length):
    runner = make(tiny_model(head_dim=40))

    def exported(unsent):
        cache = runner.new_cache()
        runner.run([Chunk(cache, 0, [*range(length), *[unsent] * 20])])
        snapshot = runner.fork(cache)
        runner.run([Chunk(cache, 2, [unsent] * 20)])
        return runner.export(snapshot, length)

    np.testing.assert_array_equal(exported(100), exported(200))
    sent = runner.new_cache()
    runner.run([Chunk(sent, 0, range(length))])
    ours, theirs = (
        runner.run([Chunk(c, length, [7], [0])])[0] for c in (runner.restore(exported(100)), sent)
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


async def test_reading_a_file_does_not_lengthen_its_retention(tiny, stored):
    session, _ = await first_turn(tiny, stored)
    (path,) = stored["cache_dir"].iterdir()
    written = path.stat().st_mtime
    async with serve(tiny, **stored) as server, server.connect(session=session) as chat:
        await chat.input("why")
        await eventually(lambda: server.metric("cache_files_total", event="read"))
    assert path.stat().st_mtime == pytest.approx(written, abs=1e-3, rel=0)
