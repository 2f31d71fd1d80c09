import struct

import pytest

from tests.support.programs import llama_server
from tests.support.servers import ask, eventually, serve

TEXT = "The river runs past the old mill, and the baker sells bread. What is the capital of France?"


@pytest.fixture
def pair(gguf, tmp_path):
    flags = ["--slot-save-path", str(tmp_path)]
    with llama_server(gguf, *flags) as one, llama_server(gguf, *flags) as other:
        yield one, other


def in_front_of(*urls, **settings):
    return serve(
        "any", backend="llama-server", backend_url=urls, temperature=0, max_tokens=8, **settings
    )


async def test_the_cache_moves_to_the_decoder_only_at_the_submit(pair, tmp_path):
    prefiller, decoder = pair
    async with (
        in_front_of(decoder.url, prefill_url=[prefiller.url]) as server,
        server.connect() as chat,
    ):
        typed = TEXT + " And my secret plan is long." * 2
        await chat.input(typed)
        await eventually(lambda: chat.status.prefilled_chars == len(typed))
        assert list(tmp_path.glob("*.bin")) == []
        done = await ask(chat, TEXT)
        assert "Paris" in done.text
        assert done.stats.reused_tokens > 0
        (file,) = tmp_path.glob("*.bin")
        _magic, _version, tokens = struct.unpack("<3I", file.read_bytes()[:12])
        assert tokens == done.stats.prompt_tokens

        await chat.input("And of Spain?")
        await eventually(lambda: chat.status.prefilled_chars)
        prefiller.process.kill()
        assert (await ask(chat, "And of Spain?")).text


async def test_killing_one_of_two_engines_loses_no_turn(pair):
    async with in_front_of(*(each.url for each in pair)) as server:
        async with server.connect() as chat:
            first = await ask(chat, TEXT)
            replicas = server.services.backend.replicas
            next(
                each
                for each, replica in zip(pair, replicas, strict=True)
                if replica.cache.model("").slots
            ).process.kill()
            second = await ask(chat, "And of Spain?")
        async with server.connect(session=chat.ready.session) as again:
            assert [turn.reply for turn in again.ready.history] == [first.text, second.text]
