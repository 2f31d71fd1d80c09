import pytest

from earlyfill import Reasoning, Text
from earlyfill.backends.parser import ReplyParser, split_unopened


@pytest.mark.parametrize(
    ("text", "reasoning", "reply"),
    [
        (
            "<think>\na < b </th\n</think>\n\nSo <think>x</think>",
            "a < b </th\n",
            "So <think>x</think>",
        ),
        ("\n<think></think>Yes", "", "Yes"),
        ("<think>cut off </thi", "cut off </thi", ""),
        (" <thin ice", "", " <thin ice"),
        ("<thi", "", "<thi"),
        ("Use <think> tags", "", "Use <think> tags"),
    ],
)
def test_the_split_is_the_same_whole_and_by_the_character(text, reasoning, reply):
    for pieces in ([text], list(text)):
        parser = ReplyParser()
        parts = [part for piece in pieces for part in parser.push(Text(piece))] + parser.flush()
        assert all(part.text for part in parts)
        joined = ["".join(p.text for p in parts if type(p) is kind) for kind in (Reasoning, Text)]
        assert joined == [reasoning, reply]


@pytest.mark.parametrize(
    ("prefix", "pieces", "expected"),
    [
        (
            "",
            [Reasoning("\nHm"), Reasoning(" so"), Text("\n\nYes")],
            [Reasoning("Hm"), Reasoning(" so"), Text("Yes")],
        ),
        ("", [Reasoning("a </think> b"), Text("c")], [Reasoning("a </think> b"), Text("c")]),
        ("It is ", [Reasoning("Hm"), Text(" so")], [Reasoning("Hm"), Text("It is so")]),
        ("", [Text("<"), Reasoning("Hm"), Text("b>")], [Reasoning("Hm"), Text("<b>")]),
        ("<think>", [Text("Hm</think>Yes")], [Reasoning("Hm"), Text("Yes")]),
    ],
)
def test_an_engines_own_reasoning_and_a_prefix_stay_apart(prefix, pieces, expected):
    parser = ReplyParser(prefix)
    assert [part for piece in pieces for part in parser.push(piece)] + parser.flush() == expected


@pytest.mark.parametrize(
    ("text", "thinking"),
    [
        ("Hm.\n</think>\n\nYes", "Hm.\n"),
        ("End it with </think> there", ""),
        ("Like this:\n```\n</think>\n```", ""),
        ("Write <think>\nand then\n</think>\n", ""),
    ],
)
def test_a_closing_tag_that_was_never_opened(text, thinking):
    assert split_unopened(text) == (thinking, "Yes" if thinking else text)
