"""An agent's side effects, under random edits, cancels and disconnects, on a fake clock."""

import asyncio
import math
import random
from collections import Counter

import pytest

from benchmarks.clock import run_on_fake_clock
from earlyfill import Settings, Speculator
from earlyfill.backends.function.backend import FunctionBackend
from earlyfill.chat.hooks import Hooks
from earlyfill.chat.registry import ConversationRegistry
from earlyfill.chat.services import Services
from earlyfill.chat.socket.chat import Chat
from earlyfill.chat.stores.memory import MemoryStore
from earlyfill.core import STALE_SECONDS
from earlyfill.metrics import Metrics
from earlyfill.protocol import Cancel, Done, Error, Hello, Input, Ready, Submit
from tests.support.typing import random_typing


def registry_for(agent, **hooks):
    settings, metrics = Settings(), Metrics()
    backend = FunctionBackend(agent, settings, metrics)
    return ConversationRegistry(
        Services(
            Speculator(settings, backend=backend), MemoryStore(math.inf), Hooks(settings, **hooks)
        )
    )


class Visitor:
    def __init__(self, registry):
        self.registry, self.session, self.chat, self.done = registry, None, None, {}

    async def connect(self):
        if self.chat:
            self.chat.leave()
        self.chat = Chat(self.registry, self.receive, Hello(protocol=1), None, None)
        await self.chat.join(Hello(protocol=1, session=self.session))

    def receive(self, message):
        assert type(message) is not Error, message
        if type(message) is Ready:
            self.session = message.session
        elif type(message) is Done:
            self.done[message.id] = message


async def pause(rng):
    """Also by single steps of the loop, which is where races are."""
    if rng.random() < 0.5:
        await asyncio.sleep(rng.choice([0.05, 0.3, 1, 2, STALE_SECONDS]))
    for _ in range(rng.randint(0, 6)):
        await asyncio.sleep(0)


async def visit(registry, rng, name):
    visitor, sent = Visitor(registry), []
    await visitor.connect()
    for id in map(str, range(12)):
        for box in random_typing(rng):
            text = f"{name} {box}{rng.choice(['', '?'])}"
            visitor.chat.edit(Input(text=rng.choice([text] * 9 + [""])))
            await pause(rng)
            if rng.random() < 0.05:
                await visitor.connect()
        if rng.random() < 0.2:
            continue  # never sent
        sent.append(text + rng.choice(["", "", "0"]))
        submit = Submit(id=id, text=sent[-1])
        visitor.chat.submit(submit)
        while id not in visitor.done:
            await pause(rng)
            if (chance := rng.random()) < 0.1:
                visitor.chat.cancel(Cancel(id=id))
            elif chance < 0.2:
                await visitor.connect()
                visitor.chat.submit(submit)
            elif chance < 0.3:
                visitor.chat.edit(Input(text=rng.choice(["", f"{name} typed meanwhile?"])))
        done = visitor.done[id]
        assert f"Refunded {sent[-1]}".startswith(done.text)
        assert done.reason == "cancelled" or done.text == f"Refunded {sent[-1]}"
    visitor.chat.leave()
    return sent, visitor.done.values()


@pytest.mark.parametrize("seed", range(40))
def test_a_side_effect_runs_once_for_each_sent_message_and_never_for_other_text(seed):
    rng, refunded, running = random.Random(seed), [], set()

    async def agent(request):
        running.add(task := asyncio.current_task())
        try:
            await asyncio.sleep(rng.choice([0, 1]))
            await request.submitted()
            await asyncio.sleep(rng.choice([0, 0.2]))
            refunded.append(request.messages[-1].text)
            yield "Refunded "
            await asyncio.sleep(rng.choice([0, 0.5]))
            yield request.messages[-1].text
        finally:
            running.remove(task)

    async def check_submit(_event):
        await asyncio.sleep(rng.choice([0, 0.1]))

    async def scenario():
        registry = registry_for(agent, check_submit=check_submit if seed % 2 else None)
        visits = await asyncio.gather(*(visit(registry, rng, name) for name in "abcd"))
        await asyncio.sleep(5)
        assert not running
        return visits

    visits = run_on_fake_clock(scenario())
    assert Counter(refunded) == Counter(text for sent, _ in visits for text in sent)
    turns = [done for _, dones in visits for done in dones]
    assert {"cancelled", "stop"} == {done.reason for done in turns}
    assert {"whole", "none"} == {done.stats.adoption for done in turns}


@pytest.mark.parametrize("waits", [True, False])
@pytest.mark.parametrize("runs_for", [0, 45])
def test_an_old_draft_is_not_adopted_since_its_lookups_may_be_stale(waits, runs_for):
    async def agent(request):
        looked_up = asyncio.get_running_loop().time()
        await asyncio.sleep(runs_for)
        if waits:
            await request.submitted()
        yield f"{looked_up:.0f}"

    async def scenario():
        visitor = Visitor(registry_for(agent))
        await visitor.connect()
        visitor.chat.edit(Input(text="why?"))
        await asyncio.sleep(STALE_SECONDS + 2)
        visitor.chat.submit(Submit(id="1", text="why?"))
        await asyncio.sleep(runs_for + 1)
        return visitor.done["1"].text

    assert run_on_fake_clock(scenario()) == str(STALE_SECONDS + 2)


@pytest.mark.parametrize(("pause", "asked_at"), [(50, 0), (61, 61), (130, 130)])
def test_the_context_hooks_answer_is_not_used_after_a_minute(pause, asked_at):
    async def context(_event):
        return f"{asyncio.get_running_loop().time():.0f}"

    async def agent(request):
        yield request.messages[-1].text.split()[0]

    async def scenario():
        visitor = Visitor(registry_for(agent, context=context))
        await visitor.connect()
        visitor.chat.edit(Input(text="why?"))
        await asyncio.sleep(pause)
        visitor.chat.submit(Submit(id="1", text="why?"))
        await asyncio.sleep(1)
        return visitor.done["1"].text

    assert run_on_fake_clock(scenario()) == str(asked_at)
