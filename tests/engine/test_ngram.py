import pytest

from earlyfill.engine.ngram import propose


@pytest.mark.parametrize(
    ("tokens", "drafts", "expected"),
    [
        ([1, 2, 3, 4, 5, 1, 2], [], ([3, 4, 5], False)),
        ([1, 2, 3, 9, 1, 2], [[1, 2, 7]], ([7], True)),  # a tie goes to the draft
        ([0, 1, 2, 3, 9, 0, 1, 2], [[1, 2, 7]], ([3, 9, 0], False)),  # a longer match wins
        ([0xD800, 200_000, 5, 0xD800, 200_000], [], ([5, 0xD800, 200_000], False)),
        ([1, 2, 3], [[2, 3]], ([], False)),
    ],
)
def test_it_offers_what_followed_the_longest_repeat(tokens, drafts, expected):
    assert propose(tokens, drafts, count=3) == expected
