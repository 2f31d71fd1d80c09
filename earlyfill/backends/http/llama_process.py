"""No route tells of llama-server's folder or its RAM cache, but on this machine its flags do."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import psutil

_FOLDER = "--slot-save-path"


def find_slot_file(name: str, size: int) -> Path | None:
    """Return where a file is that has just been saved, if this user can reach it."""
    found = []
    for process, flags in _servers():
        with suppress(psutil.Error, OSError):
            folder = Path(flags[_FOLDER])
            path = (folder if folder.is_absolute() else process.cwd() / folder) / name
            found += [path] * (path.stat().st_size == size)
    return max(found, key=lambda each: each.stat().st_mtime_ns, default=None)


def lacks_ram_cache(port: int | None) -> bool:
    """Tell whether the server on this port is seen to have turned that off."""
    for process, flags in _servers():
        with suppress(psutil.Error):
            size = flags.get("--cache-ram") or flags.get("-cram")
            is_off = (size or process.environ().get("LLAMA_ARG_CACHE_RAM")) == "0"
            if is_off and any(each.laddr.port == port for each in process.net_connections()):
                return True
    return False


def _servers() -> Iterator[tuple[psutil.Process, dict[str, str]]]:
    for process in psutil.process_iter(["cmdline"]):
        if _FOLDER in (flags := dict(pairwise(process.info["cmdline"] or ()))):
            yield process, flags
