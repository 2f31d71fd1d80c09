"""Fits the default predictor on a folder of traces, and writes its weights.

The folder has chat.jsonl, enter.jsonl and click.jsonl. Their held-out parts play no part.
It takes about seven minutes on two cores.
"""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from statistics import median, quantiles
from typing import Any, NamedTuple

import click
import torch
from torch.nn import functional
from transformers import AutoModel, AutoTokenizer

import earlyfill.predictors
from earlyfill.bench.traces import Trace
from earlyfill.core import Message, Messages
from earlyfill.predictors.features import Context, features, state_of, words_in
from earlyfill.predictors.fitted import ENDINGS
from earlyfill.predictors.marks import closing_mark
from earlyfill.settings import DEFAULT_MODEL

from .dataset import split, turns_of
from .distil import Labelled, write_like

_CREDIT = (
    "Fitted on HALIE (Lee et al., arXiv:2212.09746), with words, embeddings and labels from "
    "SmolLM2 (Hugging Face). Both are under the Apache License 2.0."
)
_LISTED_WORDS = 9000  # the model's first, which are about its commonest
_LEAST_COUNT = 3  # rarer words and features are left out
_REPLY_WEIGHT = 0.5  # a chatbot's turns show where sentences end, but not how people close them
_ALONE_WEIGHT = 0.35  # of a message without its history, as a first one is
_WRITTEN_WEIGHT = 1.0
_CLOSINGS = 0.2, 0.55, 0.25  # of sentences: last and unmarked, last and marked, and not last
_DECAY, _MARK_DECAY, _EMBEDDING_DECAY = 0.5, 2.0, 60.0


class Example(NamedTuple):
    text: str
    features: dict[str, float]
    chances: list[float]  # that the sentence goes on, of each of ENDINGS, and of another sentence
    weight: float


def fit(traces: Sequence[Trace], written: Iterable[Labelled]) -> dict[str, Any]:
    turns = {turn: before for trace in traces for before, turn in turns_of(trace)}
    examples = [each for turn, before in turns.items() for each in _examples_in(turn, before)]
    examples += map(_example_of, written)
    texts = [words_in(turn.text) for turn in turns]
    shares, vectors = _listed_words(Counter(word for words in texts for word in words))
    weights, leans = _regress(examples, list(shares), vectors)
    words = {
        word: [round(math.log(shares[word]), 1), *(round(each, 1) for each in lean)]
        for word, lean in zip(shares, leans, strict=True)
    }
    return {"credit": _CREDIT, "weights": weights, "following": _following(texts), "words": words}


def _examples_in(turn: Message, before: Messages) -> Iterator[Example]:
    """Yield examples at the end of each word, and after each character that is outside a word.

    A user's turn gives each example twice: with its history, and without.
    """
    text, context, is_typed = turn.text, Context.of(before), turn.role == "user"
    for end in range(1, len(text) + 1):
        typed, rest = text[:end], text[end:]
        is_word = state_of(typed) == "word"
        if (is_word and re.match(r"[\w'’]", rest)) or not (is_word or is_typed):
            continue
        place = _outcome(rest) if is_word else int(not rest)
        outcome = [float(at == place) for at in range(len(ENDINGS) + 2)]
        alone = features(typed, Context())
        if is_typed:
            yield Example(typed, features(typed, context), outcome, 1 - _ALONE_WEIGHT)
            yield Example(typed, alone, outcome, _ALONE_WEIGHT)
        else:
            yield Example(typed, alone | {"reply": 3}, outcome, _REPLY_WEIGHT)


def _example_of(written: Labelled) -> Example:
    """Make an example. The model closes each sentence, but doesn't say if its message ends."""
    total, (unmarked, marked, inner) = sum(written.chances), _CLOSINGS
    closed = [unmarked * total, *(marked * each for each in written.chances), inner * total]
    found = features(written.text, Context()) | {"written": 3}
    return Example(written.text, found, [1 - total, *closed], _WRITTEN_WEIGHT)


def _outcome(rest: str) -> int:
    """Classify what follows a word. Ends inside a message also show which words end a sentence."""
    if rest in ENDINGS:
        return 1 + ENDINGS.index(rest)
    return (1 + len(ENDINGS)) * bool(closing_mark(rest[0]))


def _listed_words(counts: Counter[str]) -> tuple[dict[str, float], torch.Tensor]:
    """Return each word's share of text and its embedding. Token ranks stand in for counts."""
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    tokens = sorted(tokenizer.get_vocab().items(), key=lambda each: each[1])
    ranked = [token[1:] for token, _ in tokens if re.fullmatch("Ġ[a-z]{3,}", token)]
    by_rank = {word: 1 / (rank + 100) for rank, word in enumerate(ranked[:_LISTED_WORDS])}
    seen = {word: n for word, n in counts.items() if n >= _LEAST_COUNT or word in by_rank}
    ranks, total = sum(by_rank.values()), counts.total()
    shares = {
        word: 0.1 * by_rank.get(word, 0) / ranks + 0.9 * seen.get(word, 0) / total
        for word in sorted(by_rank | seen)
    }
    table = AutoModel.from_pretrained(DEFAULT_MODEL).get_input_embeddings().weight.detach().float()
    vectors = torch.stack([table[tokenizer.encode(f" {word}")[-1]] for word in shares])
    vectors = functional.normalize(vectors - vectors.mean(0))
    return shares, vectors * 8


def _following(texts: Iterable[list[str]]) -> dict[str, dict[str, float]]:
    pairs = Counter(pair for words in texts for pair in pairwise(["^", *words]))
    totals: Counter[str] = Counter()
    for (first, _), count in pairs.items():
        totals[first] += count
    following: dict[str, dict[str, float]] = defaultdict(dict)
    for (first, second), count in sorted(pairs.items()):
        if count >= _LEAST_COUNT:
            following[first][second] = round(count / (totals[first] + 5), 4)
    return following


def _regress(
    examples: Sequence[Example], words: list[str], vectors: torch.Tensor
) -> tuple[dict[str, list[float]], list[list[float]]]:
    """Fit a multinomial logistic regression. Embeddings let unseen words borrow from others."""
    counts = Counter(name for name, _ in {(name, x.text) for x in examples for name in x.features})
    names = sorted(name for name, count in counts.items() if count >= _LEAST_COUNT)
    column, row_of = ({key: at for at, key in enumerate(keys)} for keys in (names, words))
    cells = [
        (row, column[name], value)
        for row, each in enumerate(examples)
        for name, value in each.features.items()
        if name in column
    ]
    rows, columns, values = (torch.tensor(each) for each in zip(*cells, strict=True))
    is_word = torch.tensor([state_of(each.text) == "word" for each in examples])
    last_two = [["", "", *words_in(each.text)][:-3:-1] for each in examples]
    places = torch.tensor([[row_of.get(word, -1) for word in pair] for pair in last_two])
    outcomes = torch.tensor([each.chances for each in examples])
    importance = torch.tensor([each.weight for each in examples], dtype=torch.float32)
    impossible = -30.0 * torch.outer(~is_word, torch.arange(len(ENDINGS) + 1) > 0)

    # A feature has one weight for all endings, and a smaller one for each.
    common, own = torch.zeros(len(names), 1), torch.zeros(len(names), len(ENDINGS) + 1)
    directions = torch.zeros(vectors.shape[1], 2)
    parameters = [each.requires_grad_() for each in (common, own, directions)]
    optimiser = torch.optim.LBFGS(parameters, max_iter=150, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimiser.zero_grad()
        terms = (common + own).index_select(0, columns) * values[:, None]
        lean = ((vectors @ directions).gather(0, places.clamp(0)) * (places >= 0)).sum(1)
        scores = impossible.index_add(0, rows, terms) + (lean * is_word)[:, None]
        errors = functional.cross_entropy(
            functional.pad(scores, (1, 0)), outcomes, reduction="none"
        )
        decays = zip((_DECAY, _MARK_DECAY, _EMBEDDING_DECAY), parameters, strict=True)
        total = errors @ importance + sum(decay * each.square().sum() for decay, each in decays)
        total.backward()
        return total.detach()

    optimiser.step(loss)
    weights = {
        name: [round(each, 2) for each in row]
        for name, row in zip(names, (common + own).tolist(), strict=True)
        if max(map(abs, row)) >= 0.06 and name not in ("reply", "written")
    }
    return weights, (vectors @ directions).tolist()


def _describe_rhythm(traces: Sequence[Trace]) -> str:
    """Describe the figures behind the constants in `speculation/policy.py` and `budget.py`."""
    gaps = [[b.ms - a.ms for a, b in pairwise(trace.events)] for trace in traces]
    ratios = [gap / median(each) for each in gaps if len(each) > 9 for gap in each]
    longer = {n: sum(ratio > n for ratio in ratios) / len(ratios) for n in (2, 4, 8, 16)}
    delays = quantiles((trace.submit_ms - trace.events[-1].ms for trace in traces), n=10)[::2]
    tail = ", ".join(f"{share:.1%} over {n}×" for n, share in longer.items())
    return f"gaps are {tail} the median; sends follow after {list(map(round, delays))} ms"


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(folder: Path) -> None:
    parts = {kind: split(folder, kind).fitting for kind in ("chat", "enter", "click")}
    typed = {x.text for trace in parts["chat"] for _, x in turns_of(trace) if x.role == "user"}
    traces = [trace for each in parts.values() for trace in each]
    fitted = fit(traces, write_like(sorted(typed)))
    path = Path(earlyfill.predictors.__file__).with_name("fitted.json")
    lines = json.dumps(fitted, separators=(",", ":")).replace('],"', '],\n"')  # an entry on each
    path.write_text(f"{lines}\n", encoding="utf-8")
    click.echo(f"Wrote {path}")
    for kind in ("enter", "click"):  # the rhythms of chat.jsonl are borrowed
        click.echo(f"{kind}: {_describe_rhythm(parts[kind])}")


if __name__ == "__main__":
    main()
