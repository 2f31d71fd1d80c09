"""This module tells which instructions the kernels may use. It heeds NUMBA_CPU_FEATURES."""

import platform

from llvmlite import binding
from numba import config
from numba.core.codegen import get_host_cpu_features

NAME: str = binding.get_host_cpu_name() if config.CPU_NAME is None else config.CPU_NAME
FEATURES: str = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES


def has(feature: str) -> bool:
    return f"+{feature}" in FEATURES.split(",")


# Old and virtual x86 processors can't convert float16, and LLVM would call a missing function.
CONVERTS_FLOAT16 = has("f16c") or platform.machine().lower() not in ("x86_64", "amd64")
