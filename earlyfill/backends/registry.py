"""Starts the backend that the settings name."""

from ..metrics import Metrics
from ..settings import Settings
from .interface import Backend
from .remote.backend import RemoteBackend


def start_backend(settings: Settings, metrics: Metrics) -> Backend:
    if settings.backend != "local":
        return RemoteBackend(settings, metrics)
    from .embedded.loading import load_backend  # brings in torch, which takes seconds

    return load_backend(settings, metrics)
