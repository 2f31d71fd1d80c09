import random

import pytest
from tokenizers import decoders

from earlyfill.backends.embedded.template import Template
from earlyfill.engine.detokenizer import Detokenizer
from tests.support.models import tiny_tokenizer

TOKENIZER = tiny_tokenizer()
DECODE = Template(TOKENIZER, None).decode


def stream(tokens, stop=(), decode=DECODE):
    detokenizer, pieces = Detokenizer(decode, stop), []
    for token in tokens:
        if not detokenizer.stopped:
            pieces.append(detokenizer.push(token))
    return [*pieces, detokenizer.flush()]


def test_pieces_add_up_to_the_whole_even_for_broken_bytes():
    rng = random.Random(0)
    for _ in range(500):
        tokens = rng.choices(range(290), k=rng.randint(0, 20))
        assert "".join(stream(tokens)) == DECODE(tokens)


def test_a_character_is_never_split():
    assert [piece for piece in stream(TOKENIZER.encode("🙂日")) if piece] == ["🙂", "日"]


def test_a_decoder_that_drops_a_leading_space_keeps_the_later_ones():
    words = ["▁the", "▁", "▁uni", "verse", None]

    def decode(tokens):
        return decoders.Metaspace().decode([words[token] for token in tokens if words[token]])

    assert "".join(stream([0, 4, 2, 3, 1, 0], decode=decode)) == "the universe  the"


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        (["s the u"], "what i"),
        (["verse", "is"], "what "),
        (["what"], ""),
        (["🙂"], "what is the universe "),
        (["is thx", "🙂!"], "what is the universe 🙂"),
    ],
)
def test_no_part_of_a_stop_string_is_sent(stop, expected):
    assert "".join(stream(TOKENIZER.encode("what is the universe 🙂"), stop)) == expected
