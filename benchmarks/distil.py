"""This module has a model write more chat, and rate the chance of a closing mark at each word.

A thousand real messages are too few to learn which words end a sentence.
"""

import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from .run import SMALL_MODEL

_ROUNDS, _BATCH, _TOKENS, _SHOWN = 15, 96, 32, 5
_TEMPERATURE, _TOP_TOKENS = 0.9, 200


class Labelled(NamedTuple):
    """A model gave these chances that `.`, `?` or `!` follows a text ending in a whole word."""

    text: str
    chances: list[float]


@torch.no_grad()
def write_like(messages: Sequence[str]) -> Iterator[Labelled]:
    tokenizer = AutoTokenizer.from_pretrained(SMALL_MODEL)
    model = AutoModelForCausalLM.from_pretrained(SMALL_MODEL, dtype=torch.float32)
    spelt = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    goes_on = torch.tensor([each[:1].isalnum() or each[:1] in "'’" for each in spelt])
    marks = torch.tensor([[each.startswith(mark) for mark in ".?!"] for each in spelt]).float()
    rng = random.Random(0)
    torch.manual_seed(0)
    for _ in range(_ROUNDS):
        shown = "\n".join(rng.sample(messages, _SHOWN))
        cache = model(tokenizer(shown, return_tensors="pt").input_ids).past_key_values
        cache.batch_repeat_interleave(_BATCH)
        tokens, lines = torch.tensor([tokenizer.encode("\n")] * _BATCH), [""] * _BATCH
        for _ in range(_TOKENS):
            logits = model(tokens, cache=cache).logits[:, -1]
            closing = (logits.masked_fill(goes_on, -torch.inf).softmax(-1) @ marks).tolist()
            logits[:, tokenizer.all_special_ids] = -torch.inf
            top = logits.topk(_TOP_TOKENS)
            tokens = top.indices.gather(1, (top.values / _TEMPERATURE).softmax(-1).multinomial(1))
            for row, token in enumerate(tokens.flatten().tolist()):
                if lines[row][-1:].isalnum() and not goes_on[token]:
                    yield Labelled(lines[row], closing[row])
                lines[row] = (lines[row] + spelt[token]).rpartition("\n")[2].lstrip()
