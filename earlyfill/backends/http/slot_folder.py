"""No route names llama-server's folder, but on this machine its command line does."""

from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import psutil


def find_slot_file(name: str, size: int) -> Path | None:
    """Return where a file is that has just been saved, if this user can reach it."""
    found = []
    for process in psutil.process_iter(["cmdline"]):
        for flag, folder in pairwise(process.info["cmdline"] or ()):
            with suppress(psutil.Error, OSError):
                if flag == "--slot-save-path":
                    path = Path(
                        folder if Path(folder).is_absolute() else process.cwd(), folder, name
                    )
                    found += [path] * (path.stat().st_size == size)
    return max(found, key=lambda each: each.stat().st_mtime_ns, default=None)
