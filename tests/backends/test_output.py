import pytest

from earlyfill.backends.output import ReasoningSplitter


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
        splitter = ReasoningSplitter()
        parts = [part for piece in pieces for part in splitter.push(piece)] + splitter.flush()
        assert all(text for _, text in parts)
        joined = [
            "".join(text for kind, text in parts if kind == k) for k in ("reasoning", "delta")
        ]
        assert joined == [reasoning, reply]
