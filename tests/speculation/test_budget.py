"""The budget of requests, with many typists at once on a fake clock."""

import asyncio
import random

import pytest

from benchmarks.clock import run_on_fake_clock
from earlyfill import Ending, Settings, Speculator


@pytest.mark.parametrize("cap", [0, 0.5, 1, 3])
@pytest.mark.parametrize("seed", range(6))
def test_no_message_and_no_run_of_twenty_costs_more_than_the_cap_allows(cap, seed):
    rng, costs, runs, typists = random.Random(seed), [], [], [1, 5, 40][seed % 3]

    async def agent(request):
        request.state.append(request.messages[-1].text)
        runs.append(1)
        yield "Yes."

    async def predictor(_request, _typing):
        return [Ending(rest, rng.choice([0.01, 0.9])) for rest in ("", "?")]

    async def typist(speculator):
        for _ in range(120 // typists):
            box, text = speculator.box(state=[]), ""
            for _ in range(rng.choice([1, 2, 12])):
                box.update(text := text + "a")
                await asyncio.sleep(rng.choice([0.1, 0.1, 1]))
            if rng.random() < 0.8:
                costs.append(cost := [])  # in the order of the submits
                assert [each async for each in box.submit(text + rng.choice("?!"))] == ["Yes."]
                cost.append(len(box.state) - 1)
            rng.choice([box.close, box.clear, lambda: None])()

    async def scenario():
        settings = Settings(mode="draft", draft_requests=cap)
        async with Speculator(settings, backend=agent, predictor=predictor) as speculator:
            await asyncio.gather(*(typist(speculator) for _ in range(typists)))

    run_on_fake_clock(scenario())
    costs = [cost for (cost,) in costs]
    assert max(costs) <= (cap and int(cap) + 1)
    assert max(sum(costs[at : at + 20]) for at in range(len(costs))) <= 20 * cap
    assert sum(costs) >= cap * len(costs) / 8
    never_sent = 120 - len(costs)  # some of them are still open, and so on credit
    assert len(runs) - len(costs) <= cap * len(costs) + (cap + 1) * min(never_sent, typists + 20)
