"""Many conversations on one engine: whose turn it is, and whose cache goes."""

import itertools
import random
from collections import Counter

import pytest

from earlyfill.engine.runners import kernel_runner
from earlyfill.engine.scheduler import PassSizes
from earlyfill.engine.sequence import Meter
from tests.support.rig import MAX_TOKENS, Rig, User, converse

PASTE = "the universe " * 200


def rig_of(reference, pages):
    """With room for this many pages, besides the system prompt's one."""
    return Rig(reference, memory=(1 + pages) * Rig(reference).runner.size(1, 0))


def tokens_by_user(rig):
    users = {id(user.sequence.cache): user for user in rig.users}
    return Counter(users[id(c.cache)] for chunks in rig.passes for c in chunks for _ in c.tokens)


def test_speculation_only_fills_the_rows_that_replies_leave_empty(reference):
    def tiles(with_typist):
        rig = Rig(reference)
        typist, asker = User(rig), User(rig)
        typist.type(PASTE * with_typist)
        if not with_typist:
            rig.engine.forget_unsent(typist.sequence)
        asker.submit("what is")
        while not asker.results:
            rig.engine.step()
        assert (tokens_by_user(rig)[typist] > MAX_TOKENS) == with_typist
        return [-(-sum(len(chunk.tokens) for chunk in chunks) // 4) for chunks in rig.passes]

    assert tiles(with_typist=True) == tiles(with_typist=False)


def test_a_submitted_paste_goes_in_small_pieces_beside_a_running_reply(reference):
    rig = Rig(reference)
    asker, paster = User(rig), User(rig)
    asker.submit("what is")
    rig.engine.step()
    rig.passes.clear()
    paster.submit(PASTE)
    while not asker.results:
        rig.engine.step()
    assert len(rig.passes) < MAX_TOKENS
    assert (
        max(len(c.tokens) for chunks in rig.passes for c in chunks) == PassSizes().beside_decoding
    )


@pytest.mark.parametrize("crowd", ["tenant", "user"])
def test_many_conversations_get_no_more_speculation_than_one(reference, crowd):
    rig, meter = Rig(reference), Meter()
    *greedy, modest = *(User(rig, **{crowd: meter}) for _ in range(4)), User(rig)
    for user in rig.users:
        user.type(PASTE)
    for _ in range(20):
        rig.engine.step()
    tokens = tokens_by_user(rig)
    assert tokens[modest] == sum(tokens[user] for user in greedy)


def test_the_replies_at_once_are_averaged_over_time_and_typists_dont_count(reference):
    rig = Rig(reference)
    for _ in range(5):
        User(rig).submit("why")
        User(rig).type(PASTE)
    rig.engine.clock = lambda: len(rig.passes) * 30  # so long that only this pass matters
    rig.engine.step()
    assert rig.engine.replies.read(30) == pytest.approx(5, abs=0.01)
    assert rig.engine.replies.read(60) < 0.01


def test_speculation_that_is_queued_when_overload_begins_waits_for_its_end(reference):
    rig = Rig(reference)
    typist, asker = User(rig), User(rig)
    typist.type(PASTE)
    asker.submit("what is")
    rig.engine.replies.add(rig.engine.clock(), seconds=30, count=100)
    while not asker.results:
        rig.engine.step()
    assert tokens_by_user(rig).keys() == {asker}
    rig.settle()
    assert tokens_by_user(rig)[typist] > len(PASTE.split())


def test_a_submit_breaks_off_a_pass_of_speculation_and_nothing_is_lost(reference, monkeypatch):
    rig, forward = Rig(reference), kernel_runner.forward
    typist, asker = User(rig), User(rig)
    typist.type("what is the universe")

    def submit_comes_in(*arguments):
        if arguments[-1] == 0:
            rig.engine.preempt(asker.sequence)
        forward(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(kernel_runner, "forward", submit_comes_in)
        rig.engine.step()
        assert typist.sequence.cached == rig.template.system_prefix
        asker.submit("why")
        rig.engine.step()
        assert asker.output()  # a reply's pass is never broken off
    typist.submit("what is the universe")
    rig.settle()
    assert typist.output() == typist.expected("what is the universe")


def test_drafts_are_evicted_first_and_then_the_longest_idle(reference):
    rig = rig_of(reference, pages=6)
    older, newer, drafter = User(rig), User(rig), User(rig)
    for user in (older, newer):
        user.submit("why")
        rig.settle()
    drafter.draft("why")
    rig.settle()
    assert [len(user.sequence.cache.pages) for user in rig.users] == [2, 2, 2]

    User(rig).type("why")
    rig.settle()
    assert [len(user.sequence.cache.pages) for user in rig.users] == [2, 2, 1, 1]
    User(rig).type("why")
    rig.settle()
    assert [user.sequence.cache is None for user in rig.users] == [True, False, False, False, False]


def test_speculation_is_shed_rather_than_evict_someone_who_is_typing(reference):
    rig = rig_of(reference, pages=3)
    typist, paster = User(rig), User(rig)
    typist.type("why")
    rig.settle()
    paster.type(PASTE)
    rig.settle()
    assert typist.sequence.cache is not None
    assert rig.metrics.registry.get_sample_value("earlyfill_shed_total", {"reason": "memory"}) == 1


def test_replies_that_do_not_fit_together_queue_in_order(reference):
    rig = rig_of(reference, pages=2)
    for text in ("why", "what", "is"):
        User(rig).submit(text)
    rig.settle()
    started = [user.submission.started for user in rig.users]
    assert started == sorted(set(started))
    assert [user.output() for user in rig.users] == [
        user.expected(text) for user, text in zip(rig.users, ("why", "what", "is"), strict=True)
    ]


@pytest.mark.parametrize("seed", range(12))
def test_replies_are_right_and_memory_adds_up_under_any_evictions(reference, seed):
    rng, rig = random.Random(seed), rig_of(reference, pages=24)
    for _ in itertools.zip_longest(*(converse(User(rig), rng) for _ in range(8))):
        rig.engine.step()
        rig.check_memory()
    assert rig.metrics.evictions.collect()[0].samples
    for user in rig.users:
        rig.engine.close(user.sequence)
    assert rig.engine.memory.used == rig.runner.size(len(rig.template.system_prefix), 0)
