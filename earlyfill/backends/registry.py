"""This module starts the backend that the settings name, or wraps a function as one."""

from importlib.util import find_spec

from ..errors import SetupError
from ..metrics import Metrics
from ..outbound import respell_socks_proxies
from ..settings import Settings
from .function.backend import FunctionBackend
from .http.backend import HttpBackend
from .interface import Backend, Function


def start_backend(
    settings: Settings,
    metrics: Metrics,
    function: Function | None = None,
    is_verbatim: bool = False,
) -> Backend:
    if function is not None:
        return FunctionBackend(function, settings, metrics, is_verbatim)
    if settings.backend != "local":
        return HttpBackend(settings, metrics)
    if not all(map(find_spec, ("llguidance", "numba", "torch", "transformers"))):
        raise SetupError(
            "The embedded engine isn't part of earlyfill-slim. Install earlyfill in its place, "
            "or name another engine with --backend and --backend-url."
        )
    respell_socks_proxies()  # for the model's download
    from .embedded.backend import load_backend  # brings in torch, which takes seconds

    return load_backend(settings, metrics)
