import pytest

from earlyfill.backends.http import cache, replica
from earlyfill.launcher import launch as launches
from earlyfill.proxy import tracker
from tests.support.launches import (
    Machine,
)
from tests.support.one_slot import OneSlot
from tests.support.servers import site


@pytest.fixture(autouse=True)
def _own_folder_and_no_pauses(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(launches, "_ENTER_SECONDS", 0)
    monkeypatch.setattr(launches, "_SHORTEST_PAUSE", 0)
    monkeypatch.setattr(tracker, "_IDLE_SECONDS", 0.02)
    monkeypatch.setattr(replica, "_FRESH_SECONDS", 0)
    for module in (cache, replica):
        monkeypatch.setattr(module, "SETTLE_SECONDS", 0.01)


@pytest.fixture
async def machine():
    async with site(*(engine := OneSlot()).routes()) as url:
        yield Machine(engine, url)
