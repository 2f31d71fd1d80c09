import itertools
import random

import pytest

from earlyfill.engine.runners.transformers_runner import TransformersRunner
from earlyfill.engine.sampler import Sampler
from earlyfill.engine.scheduler import PassSizes
from tests.support.rig import GREEDY, MAX_TOKENS, Rig, User, converse


@pytest.mark.parametrize("seed", range(40))
def test_replies_equal_generate_after_any_edits_drafts_cancels_and_chunk_sizes(reference, seed):
    rng = random.Random(seed)
    sizes = PassSizes(
        reply=rng.randint(1, 70),
        speculative=rng.randint(1, 40),
        guessing=rng.randint(0, 24),
        guesses_are_cheap=seed % 5 > 0,
    )
    rig = Rig(reference, sizes, TransformersRunner(reference.model) if seed % 4 == 0 else None)
    users = [converse(User(rig, each), rng) for each in (GREEDY, GREEDY, Sampler(0.9, 0.95, seed))]
    for _ in itertools.zip_longest(*users):
        rig.engine.step()
    assert rig.passes


def test_the_system_prompt_is_never_computed_again(reference):
    rig = Rig(reference)
    for user in (User(rig), User(rig)):
        user.submit("why")
        rig.settle()
        assert user.results[0].usage.reused_tokens == len(rig.template.system_prefix) > 10
    assert min(chunk.start for chunks in rig.passes for chunk in chunks) == len(
        rig.template.system_prefix
    )


def test_stats_count_the_tokens_that_were_really_computed(reference):
    rig = Rig(reference, PassSizes(guessing=0, tile=1))
    user = User(rig)
    for box in ("what is the university", "what is the universe", "why is the universe"):
        user.type(box)
        rig.settle()
    early, wasted = rig.computed(), user.statuses[-1].rolled_back_tokens
    user.submit("why is the universe")
    rig.settle()
    stats = user.results[0].usage
    assert stats.speculative_tokens == early
    assert stats.wasted_tokens == wasted > 0
    assert stats.prompt_tokens - stats.reused_tokens == len(rig.template.turn_suffix)
    assert rig.computed() - early == len(rig.template.turn_suffix) + stats.output_tokens - 1


def test_a_deletion_at_the_end_needs_no_pass(reference):
    rig = Rig(reference)
    user = User(rig)
    user.type("what is the universe")
    rig.settle()
    user.type("what is")
    assert not rig.engine.step()


def test_a_submit_does_not_wait_behind_a_paste(reference):
    rig = Rig(reference)
    paster, asker = User(rig), User(rig)
    paster.type("the universe " * 200)
    rig.engine.step()
    assert rig.computed() == PassSizes().speculative
    asker.submit("why")
    rig.engine.step()
    assert asker.output()
    assert sum(len(chunk.tokens) for chunk in rig.passes[-1][1:]) < PassSizes().tile


def test_a_short_message_passes_a_long_one_and_long_ones_take_turns(reference):
    rig, action = Rig(reference), User.submit
    first, second, short = User(rig), User(rig), User(rig)
    action(first, "the universe " * 200)
    action(second, "the university " * 200)
    action(short, "why")
    rig.engine.step()
    assert rig.passes[0][0].cache is short.sequence.cache
    rig.engine.step()
    assert all(
        len(user.sequence.cached) > len(rig.template.system_prefix) for user in (first, second)
    )


def test_an_edit_drops_the_rest_of_a_paste(reference):
    rig = Rig(reference)
    user = User(rig)
    user.type("the universe " * 200)
    rig.engine.step()
    user.type("why")
    rig.settle()
    assert len(rig.passes) == 2


def test_replies_share_their_passes(reference):
    rig = Rig(reference)
    for text in ("why", "what", "is"):
        User(rig).submit(text)
    rig.settle()
    assert len(rig.passes[0]) == 3
    assert len(rig.passes) <= MAX_TOKENS


def test_forgetting_drops_unsent_tokens_and_keeps_the_history(reference):
    rig = Rig(reference)
    user = User(rig)
    user.submit("why")
    rig.settle()
    user.history += ["why", "".join(user.pieces)]
    user.type("the universe " * 50)
    rig.settle()
    rig.engine.forget_unsent(user.sequence)
    cached = user.sequence.cached
    assert cached == user.generation.tokens[: len(cached)]
    assert len(cached) >= user.generation.prompt_length
    assert len(user.sequence.cache.pages) <= 2


def test_a_pass_that_fails_halfway_gives_an_error_and_then_the_right_reply(reference):
    rig = Rig(reference)
    user, run = User(rig), rig.runner.run

    def fail(chunks):
        run(chunks)
        for page in chunks[0].cache.pages[chunks[0].cache.borrowed :]:
            page[:] = float("nan")
        raise MemoryError

    user.type("what is the universe")
    rig.settle()
    rig.runner.run = fail
    user.submit("what is the universe")
    rig.settle()
    assert user.results[0].code == "backend_error"
    rig.runner.run = run
    user.submit("what is the universe")
    rig.settle()
    assert user.output() == user.expected("what is the universe")


@pytest.mark.parametrize("typed_since", [[], ["what"]])
def test_a_finished_draft_is_the_reply_without_another_pass(reference, typed_since):
    rig = Rig(reference)
    user = User(rig)
    user.draft("what is")
    rig.settle()
    for text in typed_since:  # rolls the draft out of the cache
        user.type(text)
        rig.settle()
    user.submit("what is")
    stats = user.results[0].usage
    assert (stats.adoption, stats.drafted_tokens) == ("whole", len(user.expected("what is")))
    assert (stats.reused_tokens, stats.prefill_ms) == (stats.prompt_tokens, 0)


def test_a_stale_draft_saves_passes_as_far_as_it_is_right(reference):
    rig = Rig(reference)
    user = User(rig)
    user.draft("what is?")
    rig.settle()
    stale, expected = user.drafts["what is?"][0], user.expected("what is")
    stale.tokens[stale.prompt_length :] = [*expected[:7], expected[7] ^ 1, *expected[8:]]
    rig.passes.clear()
    user.submit("what is")
    rig.settle()
    assert user.output() == expected
    assert user.results[0].usage.adoption == "part"
    assert 5 <= user.results[0].usage.drafted_tokens <= 7
    assert len(rig.passes) <= MAX_TOKENS - 5


def test_a_draft_stops_at_its_passes_and_goes_on_where_it_paused(reference):
    rig = Rig(reference, PassSizes(speculative=64, guessing=0, tile=1))
    user = User(rig)
    for total in (3, 6):
        user.draft("what is", passes=3)
        rig.settle()
        assert len(rig.passes) == user.sequence.drafting_passes == total
        assert user.statuses[-1].drafted_tokens == total


def test_drafts_yield_to_typing_and_typing_to_replies(reference):
    rig = Rig(reference, PassSizes(tile=1))
    drafter, typist, asker = User(rig), User(rig), User(rig)
    drafter.draft("why", chars=1)
    rig.settle()
    rig.passes.clear()
    drafter.draft("why")
    typist.type("the universe " * 20)
    asker.submit("what")
    rig.settle()
    order = [id(chunk.cache) for chunks in rig.passes for chunk in chunks]
    turns = [cache for cache, _ in itertools.groupby(order)]
    assert turns == [id(user.sequence.cache) for user in (asker, typist, drafter)]


@pytest.mark.parametrize("sent", ["?", ".", "!"])
def test_several_endings_share_their_prefix_and_their_passes(reference, sent):
    rig, text = Rig(reference, PassSizes(speculative=64, guessing=0, tile=1)), "why is the sky " * 9
    user = User(rig)
    user.type(text + "blue")
    rig.settle()
    rig.passes.clear()
    for mark in "?.!":
        user.draft(f"{text}blue{mark}", passes=4, beside=mark != "?")
    rig.settle()
    rig.check_memory()
    assert [len(chunks) for chunks in rig.passes] == [3] * 4
    assert all(chunk.start > len(user.prompt(text)) / 2 for chunk in rig.passes[0])

    rig.passes.clear()
    user.submit(f"{text}blue{sent}")
    rig.settle()
    rig.check_memory()
    assert rig.computed() == len(user.output()) - 4  # the branch's cache was taken over
    assert user.output() == user.expected(f"{text}blue{sent}")
    assert not user.sequence.branches
