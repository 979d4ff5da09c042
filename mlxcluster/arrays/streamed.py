"""safetensors files that are written and read a tensor at a time, for models that no rank holds.

The library writes only from a dict that has every tensor in memory, and parses a file's whole
header each time it is opened.
"""

import functools
import json
import math
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mlxcluster.arrays.files import open_tensors
from mlxcluster.arrays.protocol import Host

_DTYPES = {"BOOL": "bool", "BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn"}
_DTYPES |= {f"F{bits}": f"float{bits}" for bits in (16, 32, 64)}
_DTYPES |= {f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)}
_DTYPES |= {f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


@dataclass(frozen=True)
class LazyTensor:
    """A tensor that has yet to be read. `read` may give a view of a file."""

    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], Host]

    def view(self, select: Callable[[Host], Host]) -> "LazyTensor":
        """`select` slices, transposes or reshapes."""
        shape = select(np.broadcast_to(0, self.shape)).shape
        return LazyTensor(shape, self.dtype, lambda: select(self.read()))


def concatenate(parts: Sequence[LazyTensor], axis: int) -> LazyTensor:
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return LazyTensor(
        tuple(shape), parts[0].dtype, lambda: np.concatenate([p.read() for p in parts], axis)
    )


def lazy_tensors(path: Path) -> dict[str, LazyTensor]:
    """Each tensor is mapped on its own when it is read, so that the pages do not add up."""
    with open_tensors(path), path.open("rb") as file:  # The library checks the header.
        [length] = struct.unpack("<Q", file.read(8))
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        shape, dtype = tuple(entry["shape"]), _DTYPES.get(entry["dtype"], entry["dtype"])
        offset = 8 + length + entry["data_offsets"][0]
        read = functools.partial(np.memmap, path, dtype, "r", offset, shape)
        tensors[name] = LazyTensor(shape, dtype, read)
    return tensors


def save_streamed(
    path: Path,
    shapes: Mapping[str, Sequence[int]],
    fetch: Callable[[str], Host],
    dtype_of: Callable[[str], str] = lambda name: "float32",
) -> None:
    """Write tensors, asking `fetch` for each in turn."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, shape in shapes.items():
        dtype = dtype_of(name)
        start, end = end, end + np.dtype(dtype).itemsize * math.prod(shape)
        header[name] = {"dtype": _CODES[dtype], "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name, shape in shapes.items():
            tensor = np.asarray(fetch(name), dtype_of(name), order="C").reshape(shape)
            file.write(tensor.reshape(-1).view(np.uint8).data)


def load_tensor(path: Path, name: str) -> Host:
    """The file is closed again, so that the pages it mapped do not add up."""
    with open_tensors(path) as file:
        return file.get_tensor(name)
