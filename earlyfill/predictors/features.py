"""A few dozen named features describe a text and its conversation to the fitted weights."""

import re
from bisect import bisect
from collections import Counter
from statistics import median
from typing import NamedTuple

from ..core import Messages
from .marks import closing_mark

TAIL_CHARS = 400  # no more of a text is read, so a paste costs no more than a line

_WORD = re.compile(r"\w+(?:'\w*)?")
_SENTENCE_BREAK = re.compile(r"[.?!]+\s+(?=\S)|[。？！؟।\n]+\s*(?=\S)")
_TURNS = 12
_WORD_COUNTS = (2, 3, 4, 5, 6, 8, 10, 13, 18)
_LENGTHS = (6, 12, 20, 28, 36, 48, 64, 90, 140, 300)
_SHARES = (0.3, 0.5, 0.7, 0.9, 1.2, 1.6, 2.2)


def words_in(text: str) -> list[str]:
    return _WORD.findall(text[-TAIL_CHARS:].lower().replace("’", "'"))


class Context(NamedTuple):
    """This holds what the turns before a message say about it."""

    last_mark: str = "unknown"  # how this typist's last message ended
    marks: tuple[tuple[str, float], ...] = ()  # the share of each, in their recent ones
    usual_length: float = 0
    usual_sentences: int = 0
    replying_to: str = "nothing"  # the mark that the last reply ended with
    words: frozenset[str] = frozenset()
    last_words: frozenset[str] = frozenset()  # those that ended a turn

    @classmethod
    def of(cls, history: Messages) -> "Context":
        turns = [each for each in history[-_TURNS:] if each.role in ("user", "assistant")]
        texts = [each.text[-TAIL_CHARS:].rstrip() for each in turns]
        own = [text for text, each in zip(texts, turns, strict=True) if each.role == "user"]
        if not own:
            return cls()
        marks, words = Counter(map(closing_mark, own)), list(map(words_in, texts))
        return cls(
            closing_mark(own[-1]),
            tuple((mark, count / (len(own) + 1)) for mark, count in marks.items()),
            median(map(len, own)),
            round(median(len(_SENTENCE_BREAK.split(each)) for each in own)),
            closing_mark(texts[-1]),
            frozenset(word for each in words for word in each),
            frozenset(word for each in words for word in each[-1:]),
        )


def state_of(text: str) -> str:
    """Return `word` after a whole word, `mark` after a closing mark, and otherwise `other`."""
    return "word" if text[-1:].isalnum() else "mark" if closing_mark(text) else "other"


def features(text: str, context: Context) -> dict[str, float]:
    """Each name starts with the text's state, so that there is a model for each state."""
    state, tail = state_of(text), text[-TAIL_CHARS:]
    *earlier, sentence = _SENTENCE_BREAK.split(tail)
    words = words_in(sentence)
    third, second, last = ["^", "^", "^", *words][-3:]
    first, sentences = next(iter(words), ""), min(len(earlier), 2) + 1
    clause = words_in(sentence.rpartition(", ")[2])
    count, length = bisect(_WORD_COUNTS, len(words)), bisect(_LENGTHS, len(text))
    share = bisect(_SHARES, len(text) / context.usual_length) if context.usual_length else "none"
    names = [
        "bias",
        f"sentence={sentences}",
        f"sentence={sentences} usual={min(context.usual_sentences, 3)}",
        f"share={share}",
        f"first={first}",
        f"lower={tail[:1].islower()}",
        f"habit={context.last_mark}",
        f"replying={context.replying_to}",
    ]
    graded = {f"words>{at}": 0.5 for at in range(count)}
    graded |= {f"length>{at}": 0.5 for at in range(length)}
    if state == "word":
        names += [
            f"last={last}",
            f"second={second}",
            f"third={third}",
            f"pair={second} {last}",
            f"triple={third} {second} {last}",
            f"before={third} {second}",
            f"suffix={last[-2:]}",
            f"suffix={last[-3:]}",
            f"letters={min(len(last), 8)}",
            f"opening={' '.join(words[:2])}",
            f"clause={next(iter(clause), '')}",
            f"clause words={min(len(clause), 4)}",
            f"first={first} words={min(len(words), 7)}",
            f"first={first} last={last}",
            f"name={len(words) > 1 and sentence[-len(last) :][:1].isupper()}",
            f"said={last in context.words} ended={last in context.last_words}",
        ]
        graded |= {f"uses={mark}": 2 * share for mark, share in context.marks}
    else:
        bare = text.rstrip()
        sign = closing_mark(bare) or ("a" if bare[-1:].isalnum() else bare[-1:])
        sign += tail[len(tail.rstrip()) :][:1]
        names += [
            f"sign={sign}",
            f"sign={sign} sentence={sentences}",
            f"sign={sign} words={min(len(words), 4)}",
            f"sign={sign} habit={context.last_mark}",
            f"sign={sign} last={last}",
        ]
    return {f"{state} {name}": value for name, value in (dict.fromkeys(names, 1) | graded).items()}
