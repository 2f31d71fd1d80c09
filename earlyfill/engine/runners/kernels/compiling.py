"""Another process fills Numba's disk cache, since compiling would cost this one 90 MB for good."""

import pickle
import subprocess
import sys
from typing import Any

from numba import typeof
from numba.core.event import Listener, install_listener

from .forward import forward


class _NotCachedError(Exception):
    pass


class _RefuseToCompile(Listener):
    def on_start(self, _event: Any) -> None:
        raise _NotCachedError

    def on_end(self, _event: Any) -> None:
        pass


def prepare_forward(*arguments: Any) -> None:
    """Compile `forward` in another process. If that fails or can't save, the first call does."""
    signature = tuple(map(typeof, arguments))
    try:
        with install_listener("numba:compile", _RefuseToCompile()):
            forward.compile(signature)
    except _NotCachedError:
        subprocess.run([sys.executable, "-m", __name__], input=pickle.dumps(signature), check=False)


if __name__ == "__main__":
    forward.compile(pickle.load(sys.stdin.buffer))
