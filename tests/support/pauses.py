"""Tests of warming would otherwise spend their time waiting for an engine to seem idle."""

from earlyfill.backends.http import cache, replica
from earlyfill.proxy import tracker


def shorten_pauses(monkeypatch):
    monkeypatch.setattr(tracker, "_IDLE_SECONDS", 0.02)
    monkeypatch.setattr(replica, "_FRESH_SECONDS", 0)
    for module in (cache, replica):
        monkeypatch.setattr(module, "SETTLE_SECONDS", 0.01)
