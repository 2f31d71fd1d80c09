import pytest

from earlyfill.stop_filter import StopFilter


@pytest.mark.parametrize(
    ("begun", "text", "expected"),
    [
        ("", "a, b", "a"),
        ("", "\n<think>a, b\n</think>\n\nc, d", "\n<think>a, b\n</think>\n\nc"),
        ("<think>", "a, b</think> c\nd", "a, b</think> c"),
        ("<think></think>So", " a, b", " a"),
        ("So", "<think>a, b", "<think>a"),
        ("", "a <think>b, c</think>", "a <think>b"),
        ("", "<think>a, b", "<think>a, b"),
        ("", "<thi", "<thi"),
        ("", "\n<thi", ""),
        ("", "<thin, ice", "<thin"),
    ],
)
def test_only_the_reply_is_searched_however_it_is_cut(begun, text, expected):
    for size in range(1, len(text) + 1):
        filter = StopFilter([",", "\n"], begun)
        pieces = [filter.push(text[at : at + size]) for at in range(0, len(text), size)]
        assert "".join(pieces) + filter.flush() == expected
        assert filter.stopped == (expected != text)
