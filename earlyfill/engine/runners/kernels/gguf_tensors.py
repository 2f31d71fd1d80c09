"""This module reads a GGUF file's tensors. It checks their shapes, since the kernels don't."""

import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from transformers.integrations.gguf import GgufHeader, read_gguf_metadata
from transformers.integrations.gguf.dequant import GGML_BLOCK

from .packing import Projection
from .quants import QUANTS, Quant
from .vectors import Array

_KINDS: dict[int, torch.dtype | Quant] = {0: torch.float32, 1: torch.float16, 30: torch.bfloat16}
_KINDS |= {quant.ggml_type: quant for quant in QUANTS}
_CUT_SHORT = "it is cut short. Download it again"
_FIRST_PART = re.compile(r"(.*)-00001(-of-\d{5}\.gguf)")

# transformers reads a header with a vocabulary far faster than the gguf package, which takes
# seconds and hundreds of megabytes. But it knows only some of the types.
GGML_BLOCK.update({kind: sizes for kind, sizes in gguf.GGML_QUANT_SIZES.items() if sizes[0] > 1})


class _Place(NamedTuple):
    path: str
    start: int
    size: int
    shape: tuple[int, ...]
    ggml_type: int


def read_metadata(path: str) -> dict[str, Any]:
    try:
        metadata: dict[str, Any] = read_gguf_metadata(path)[0]
    except struct.error:
        raise ValueError(_CUT_SHORT) from None
    return metadata


class GgufTensors:
    """A large model may be split into parts, of which `path` is the first."""

    def __init__(self, path: str, parts: int) -> None:
        self._places = dict([*_first_part(path), *_later_parts(path, parts)])
        self.unused = set(self._places)

    def unknown_type(self) -> str | None:
        kinds = (each.ggml_type for each in self._places.values() if each.ggml_type not in _KINDS)
        return next((gguf.GGMLQuantizationType(each).name for each in kinds), None)

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def projection(self, name: str, shape: tuple[int, int]) -> Projection:
        weight, bias = f"{name}.weight", f"{name}.bias"
        kind = self._kind(weight, shape)
        return Projection(
            kind,
            *shape,
            read=lambda: self._bytes(weight).reshape(shape[0], -1),
            bias=self.floats(bias, shape[0]) if bias in self else None,
        )

    def floats(self, name: str, length: int) -> Array:
        if isinstance(kind := self._kind(name, (length,)), Quant):
            raise ValueError(f"{name} is quantised")
        return torch.from_numpy(self._bytes(name)).view(kind).float().numpy()

    def _kind(self, name: str, shape: tuple[int, ...]) -> torch.dtype | Quant:
        if name not in self:
            raise ValueError(f"it lacks the tensor {name}")
        self.unused.discard(name)
        info = self._places[name]
        kind = _KINDS[info.ggml_type]
        if info.shape != shape or (isinstance(kind, Quant) and shape[-1] % kind.inputs):
            raise ValueError(f"{name} has the shape {info.shape}, which doesn't fit the model")
        return kind

    def _bytes(self, name: str) -> Array:
        """Read a tensor. A mapped file would stay in memory beside the packed weights."""
        place = self._places[name]
        return np.fromfile(place.path, np.uint8, place.size, offset=place.start)


def _first_part(path: str) -> Iterator[tuple[str, _Place]]:
    header, length = GgufHeader.from_file(path), Path(path).stat().st_size
    for each in header.tensors:
        start = header.data_start + each.offset
        if start + each.nbytes > length:
            raise ValueError(_CUT_SHORT)
        yield each.name, _Place(path, start, each.nbytes, each.shape, each.ggml_type)


def _later_parts(first: str, parts: int) -> Iterator[tuple[str, _Place]]:
    """These have no metadata, which transformers would refuse."""
    for part in range(2, parts + 1):
        if not (name := _FIRST_PART.fullmatch(first)):
            raise ValueError(f"it is the first of {parts} parts, so it must keep its name")
        path = f"{name[1]}-{part:05}{name[2]}"
        try:
            tensors = gguf.GGUFReader(path).tensors
        except (ValueError, IndexError):
            raise ValueError(f"{path} is damaged or cut short. Download it again") from None
        for each in tensors:
            shape = tuple(reversed(each.shape.tolist()))
            yield each.name, _Place(path, each.data_offset, each.n_bytes, shape, each.tensor_type)
