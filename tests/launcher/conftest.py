import pytest

from earlyfill.launcher import launch as launches
from tests.support.launches import (
    Machine,
)
from tests.support.one_slot import OneSlot
from tests.support.pauses import shorten_pauses
from tests.support.servers import site


@pytest.fixture(autouse=True)
def _own_folder_and_no_pauses(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(launches, "_ENTER_SECONDS", 0)
    monkeypatch.setattr(launches, "_SHORTEST_PAUSE", 0)
    shorten_pauses(monkeypatch)


@pytest.fixture
async def machine():
    async with site(*(engine := OneSlot()).routes()) as url:
        yield Machine(engine, url)
