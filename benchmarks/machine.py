"""This module describes the hardware and the versions that the figures were measured on."""

import platform
import re
from importlib.metadata import version
from pathlib import Path

import joblib
import torch

from .page import table
from .run import Run


def describe(run: Run) -> str:
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    processor = named[1] if named else platform.processor() or platform.machine()
    vectors = torch.backends.cpu.get_cpu_capability()
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "numba"))
    cells = [
        f"{processor}, {joblib.cpu_count()} cores, {vectors}",
        f"Python {platform.python_version()}, {libraries}",
        "recorded" if run.folder else "generated",
    ]
    return table(["processor", "software", "typing"], [cells])
