"""Starts the backend that the settings name."""

from ..metrics import Metrics
from ..settings import Settings
from .interface import Backend


def start_backend(settings: Settings, metrics: Metrics) -> Backend:
    from .local.loading import load_backend  # brings in torch, which takes seconds

    return load_backend(settings, metrics)
