"""safetensors files that are written and read a tensor at a time, for models that no rank holds.

The library writes only from a dict that has every tensor in memory, and parses a file's whole
header each time it is opened.
"""

import json
import math
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from mlxcluster.arrays.files import open_tensors
from mlxcluster.arrays.protocol import Host

_DTYPES = {"BOOL": "bool", "BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn"}
_DTYPES |= {f"F{bits}": f"float{bits}" for bits in (16, 32, 64)}
_DTYPES |= {f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)}
_DTYPES |= {f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}

CHUNK_ELEMENTS = 1 << 21

Header = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class RowReader:
    """The `read` of a tensor whose rows can be read without the others."""

    rows: Callable[[slice], Host]

    def __call__(self) -> Host:
        return self.rows(slice(None))


@dataclass(frozen=True)
class LazyTensor:
    """A tensor that has yet to be read.

    `read` may give a view of a mapped file, whose touched pages count as the process's memory
    until the view is dropped. `chunks` and `load` touch a few megabytes at a time.
    """

    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], Host]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def view(self, select: Callable[[Host], Host]) -> "LazyTensor":
        """`select` slices, transposes or reshapes."""
        shape = select(np.broadcast_to(0, self.shape)).shape
        return LazyTensor(shape, self.dtype, lambda: select(self.read()))

    def row_reader(self) -> Callable[[slice], Host]:
        """Reads slices of rows. Without a `RowReader`, the whole tensor is read now, and kept."""
        return self.read.rows if isinstance(self.read, RowReader) else self.read().__getitem__

    def chunks(self) -> Iterator[Host]:
        """Consecutive slices of the first axis."""
        if not self.shape:
            return iter([self.read()])
        return map(self.row_reader(), row_chunks(self.shape))

    def load(self, dtype: str | None = None) -> Host:
        """A contiguous copy in memory."""
        if not isinstance(self.read, RowReader):
            return np.array(self.read(), dtype, order="C")
        loaded = np.empty(self.shape, dtype or self.dtype)
        for rows in row_chunks(self.shape):
            loaded[rows] = self.read.rows(rows)
        return loaded


def row_chunks(shape: Sequence[int]) -> list[slice]:
    step = max(1, CHUNK_ELEMENTS // max(1, math.prod(shape[1:])))
    return [slice(start, start + step) for start in range(0, shape[0], step)]


def concatenate(parts: Sequence[LazyTensor], axis: int) -> LazyTensor:
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return LazyTensor(
        tuple(shape), parts[0].dtype, lambda: np.concatenate([p.read() for p in parts], axis)
    )


def lazy_tensors(path: Path) -> dict[str, LazyTensor]:
    """Each tensor is mapped on its own when it is read, so that the pages do not add up."""
    start, header = read_header(path)
    return {
        name: _mapped(path, entry_dtype(x), start + x["data_offsets"][0], tuple(x["shape"]))
        for name, x in header.items()
    }


def read_header(path: Path) -> tuple[int, Header]:
    """Where the tensors start, and an entry for each."""
    with open_tensors(path), path.open("rb") as file:  # The library checks the header.
        [length] = struct.unpack("<Q", file.read(8))
        return 8 + length, parse_header(file.read(length))


def parse_header(text: bytes) -> Header:
    return {name: entry for name, entry in json.loads(text).items() if name != "__metadata__"}


def entry_dtype(entry: dict[str, Any]) -> str:
    return _DTYPES.get(entry["dtype"], entry["dtype"])


def _mapped(path: Path, dtype: str, offset: int, shape: tuple[int, ...]) -> LazyTensor:
    def whole() -> Host:
        return np.memmap(path, dtype, "r", offset, shape)

    return LazyTensor(shape, dtype, RowReader(lambda rows: whole()[rows]) if shape else whole)


def save_streamed(
    path: Path,
    shapes: Mapping[str, Sequence[int]],
    fetch: Callable[[str], Host | LazyTensor],
    dtype_of: Callable[[str], str] = lambda name: "float32",
    format: str = "pt",
) -> None:
    """Write tensors, asking `fetch` for each in turn."""
    header: dict[str, object] = {"__metadata__": {"format": format}}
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
            _write(file, fetch(name), shape, dtype_of(name))


def _write(file: BinaryIO, tensor: Host | LazyTensor, shape: Sequence[int], dtype: str) -> None:
    for chunk in tensor.chunks() if isinstance(tensor, LazyTensor) else [np.reshape(tensor, shape)]:
        file.write(np.asarray(chunk, dtype, order="C").reshape(-1).view(np.uint8).data)


def load_tensor(path: Path, name: str) -> Host:
    """The file is closed again, so that the pages it mapped do not add up."""
    with open_tensors(path) as file:
        return file.get_tensor(name)
