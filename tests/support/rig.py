"""Drives the engine pass by pass, without its thread, so that every interleaving is repeatable."""

import itertools

import torch

from earlyfill.backends.embedded.template import Template
from earlyfill.engine.detokenizer import Detokenizer
from earlyfill.engine.engine import Engine
from earlyfill.engine.jobs import Generation, Prefill
from earlyfill.engine.requests import SpeculativeRequest, Submission
from earlyfill.engine.runners.kernel_runner import KernelRunner
from earlyfill.engine.runners.kernels.from_transformers import pack
from earlyfill.engine.sampler import Sampler
from earlyfill.engine.scheduler import PassSizes
from earlyfill.engine.sequence import Meter
from earlyfill.metrics import Metrics
from tests.support.typing import random_typing

MAX_TOKENS = 10
GREEDY = Sampler(0, 1, 0)


class Rig:
    """An engine, and a record of its passes."""

    def __init__(self, reference, sizes=None, runner=None, memory=2**30, keeps_passes=True):
        self.reference, self.tenant = reference, Meter()
        self.template = Template(reference.tokenizer, None)
        self.runner = runner or KernelRunner(pack(reference.model), threads=2)
        self.metrics, self.memory, self.users = Metrics(), memory, []
        self.time = itertools.count(step=0.01)
        self.engine = Engine(
            self.runner,
            self.template.system_prefix,
            sizes or PassSizes(),
            memory,
            self.metrics,
            lambda: next(self.time),
        )
        self.passes, run = [], self.runner.run
        if keeps_passes:  # and with them, their caches
            self.runner.run = lambda chunks: self.passes.append(chunks) or run(chunks)

    def settle(self):
        while self.engine.step():
            pass

    def check_memory(self):
        """The pages that really exist are within the account, and the account within the limit."""
        members = [each for user in self.users for each in (user.sequence, *user.sequence.branches)]
        sequences = [each for each in members if each.cache is not None]
        caches = [self.engine._prefix_cache, *(each.cache for each in sequences)]
        pages = {id(page): page.nbytes for cache in caches for page in cache.pages}
        sizes = [self.runner.size(len(each.cached), each.shared) for each in sequences]
        accounted = self.runner.size(len(self.template.system_prefix), 0) + sum(sizes)
        assert sum(pages.values()) <= accounted == self.engine.memory.used <= self.memory

    def computed(self):
        return sum(len(chunk.tokens) for chunks in self.passes for chunk in chunks)


class User:
    def __init__(self, rig, sampler=GREEDY, tenant=None, user=None):
        self.rig, self.sampler, self.history, self.statuses = rig, sampler, [], []
        self.sequence = rig.engine.open(
            lambda progress, _: self.statuses.append(progress),
            tenant or rig.tenant,
            user or Meter(),
        )
        rig.users.append(self)
        self.drafts = {}

    def prompt(self, text):
        return self.rig.reference.prompt(*self.history, text)

    def type(self, text, needs_logits=False):
        prompt = self.prompt(text)
        self.begin(
            SpeculativeRequest(
                Prefill(prompt[: self.rig.template.open_length(prompt)], needs_logits)
            )
        )

    def draft(self, text, chars=1000, passes=1000, beside=False):
        if text not in self.drafts:
            pieces, decoder = [], Detokenizer(self.rig.template.decode)
            job = Generation(
                self.prompt(text), MAX_TOKENS, {1}, self.sampler, decoder, pieces.append
            )
            self.drafts[text] = job, pieces
        request = SpeculativeRequest(self.drafts[text][0], chars=chars, passes=passes)
        if beside:
            self.rig.engine.begin_beside(self.sequence, request)
        else:
            self.begin(request)

    def submit(self, text):
        self.draft(text, passes=0)
        (self.generation, self.pieces), self.results = self.drafts[text], []
        self.submission = Submission(self.generation, self.results.append, self.rig.engine.clock())
        self.begin(self.submission)
        self.drafts = {}

    def begin(self, request):
        drafts = tuple(job for job, _ in self.drafts.values())
        self.rig.engine.begin(self.sequence, request, drafts)

    def output(self):
        return self.generation.tokens[self.generation.prompt_length :]

    def expected(self, text):
        prompt, reference = self.prompt(text), self.rig.reference
        if self.sampler is GREEDY:
            return reference.continuation(prompt, MAX_TOKENS)
        output = []  # no cache, no guesses, and one token at a time
        while len(output) < MAX_TOKENS and output[-1:] != [1]:
            logits = reference.model(torch.tensor([prompt + output])).logits[0, -1]
            output.append(self.sampler.pick(logits.detach().numpy(), len(output)))
        return output


def converse(user, rng):
    """Yields wherever the engine may run a pass."""
    for _ in range(3):
        if user.history and rng.random() < 0.3:
            del user.history[-2:]  # edits the last turn
        boxes = random_typing(rng)
        for box in boxes[: rng.choice([-1, None])]:  # the last keys may not arrive
            user.type(box, rng.choice([False, True]))
            if rng.random() < 0.7:
                guess = rng.choice([box, box + "?", boxes[-1]])
                user.draft(guess, chars=rng.randint(1, 20), passes=rng.randint(1, 12))
                others = sorted({box + ".", box + "?", boxes[-1], guess})
                for other in rng.sample(others, rng.randint(0, 2)):
                    yield from range(rng.choice([0, 0, 2]))
                    user.draft(other, rng.randint(1, 20), rng.randint(1, 12), beside=True)
            if rng.random() < 0.1:
                user.rig.engine.forget_unsent(user.sequence)
            yield from range(rng.choice([0, 1, 3, 50]))
        user.submit(boxes[-1])
        cancel_after = rng.choice([None, None, rng.randint(0, 8)])
        for waited in itertools.count():
            if waited == cancel_after:
                user.rig.engine.stop(user.sequence, user.submission)
            if user.results:
                break
            yield
        (outcome,), expected = user.results, user.expected(boxes[-1])
        if outcome.reason == "cancelled":
            expected = expected[: len(user.output())]
        assert user.output() == expected
        assert "".join(user.pieces) == user.rig.template.decode(expected)
        assert outcome.usage.drafted_tokens <= outcome.usage.output_tokens
        assert 0 <= outcome.usage.wasted_tokens <= outcome.usage.speculative_tokens
        user.history += [boxes[-1], "".join(user.pieces)]
