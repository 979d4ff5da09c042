"""Quantized tensors that have yet to be read, and moving their rows about without unpacking them.

Such a tensor reads as the values that it stands for, so a model is the same whichever of its
tensors a backend can keep packed. Each row is packed on its own. So to stack, split or interleave
packed tensors, that is done to the numbers of their rows, which then say what to gather.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from mlxcluster.arrays import Host
from mlxcluster.arrays.streamed import CHUNK_ELEMENTS, LazyTensor, RowReader
from mlxcluster.errors import InputError
from mlxcluster.lm.quantization import Format, Packed, dequantize, widen

# Gives the rows of these numbers, a few at a time.
PackedRows = Callable[[Host], Iterator[Packed]]

_WEIGHTS_AT_ONCE = 1 << 17  # In float32 they fit a CPU's cache.


@dataclass(frozen=True)
class QuantizedTensor(LazyTensor):
    """Its rows are numbered through all experts. A `transposed` one reads as (in, out)."""

    format: Format
    scales_dtype: str
    transposed: bool
    packed_rows: PackedRows

    @classmethod
    def of(
        cls,
        shape: tuple[int, ...],
        format: Format,
        scales_dtype: str,
        transposed: bool,
        packed_rows: PackedRows,
    ) -> "QuantizedTensor":
        read = RowReader(functools.partial(_dequantized, shape, format, transposed, packed_rows))
        return cls(shape, "float32", read, format, scales_dtype, transposed, packed_rows)

    @property
    def rows(self) -> tuple[int, ...]:
        return swapped(self.shape, self.transposed)[:-1]

    @property
    def inputs(self) -> int:
        return swapped(self.shape, self.transposed)[-1]

    def packed(self) -> Packed:
        """As (out, in), after any axis of experts."""
        count = math.prod(self.rows)
        parts: list[Host] = []
        done = 0
        for chunk in self.packed_rows(np.arange(count)):
            new = chunk.parts.values()
            parts = parts or [np.empty((count, x.shape[1]), x.dtype) for x in new]
            for whole, part in zip(parts, new, strict=True):
                whole[done : done + len(part)] = part
            done += len(chunk.words)
        return Packed(self.format, *(part.reshape(*self.rows, -1) for part in parts))

    def packed_bytes(self) -> int:
        weights, (group_size, bits, mode) = math.prod(self.shape), self.format
        per_group = np.dtype(self.scales_dtype).itemsize * (2 if mode == "affine" else 1)
        return weights * bits // 8 + weights // group_size * per_group


class RowNumbers:
    """Numbers the rows of some tensors, one tensor after another."""

    def __init__(self, tensors: Mapping[str, QuantizedTensor]) -> None:
        self._tensors = list(tensors.values())
        self._firsts = np.cumsum([0, *(math.prod(x.rows) for x in self._tensors)])
        # In each tensor's place, its rows' numbers, with one column for all its inputs.
        self.stand_ins = {}
        for (name, tensor), first in zip(tensors.items(), self._firsts, strict=False):
            shape = swapped((*tensor.rows, 1), tensor.transposed)
            self.stand_ins[name] = LazyTensor(
                shape, "int64", functools.partial(_count_from, int(first), shape)
            )

    def moved(self, shape: tuple[int, ...], moved: LazyTensor) -> QuantizedTensor | None:
        """The tensor of that shape that was made as `moved` was made of the stand-ins.

        None if more was done to them than moving whole rows, or if no one format holds those.
        """
        transposed = moved.shape != (*shape[:-1], 1)
        if swapped(moved.shape, transposed) != (*swapped(shape, transposed)[:-1], 1):
            return None
        numbers = moved.read().ravel()
        if (numbers % 1).any() or numbers.min() < 0 or numbers.max() >= self._firsts[-1]:
            return None
        owners = [self._tensors[i] for i in np.unique(self._owners(numbers))]
        kinds = {(x.format.mode, x.scales_dtype, x.inputs) for x in owners}
        if len(kinds) > 1 or owners[0].inputs != swapped(shape, transposed)[-1]:
            return None
        sizes, bits, modes = zip(*(x.format for x in owners), strict=True)
        format = Format(min(sizes), max(bits), modes[0])
        packed_rows = functools.partial(self._gather, format, moved)
        return QuantizedTensor.of(shape, format, owners[0].scales_dtype, transposed, packed_rows)

    def _owners(self, numbers: Host) -> Host:
        return self._firsts.searchsorted(numbers, "right") - 1

    def _gather(self, format: Format, moved: LazyTensor, rows: Host) -> Iterator[Packed]:
        numbers = moved.read().ravel()[rows].astype(np.int64)
        inputs = self._tensors[self._owners(numbers[:1])[0]].inputs
        for run in _split(numbers, CHUNK_ELEMENTS // inputs):
            owners, chunks = self._owners(run), list[Packed]()
            for i in np.unique(owners):
                own = self._tensors[i].packed_rows(run[owners == i] - self._firsts[i])
                chunks += (x if x.format == format else widen(x, format) for x in own)
            order = np.argsort(owners, kind="stable").argsort()
            parts = zip(*(chunk.parts.values() for chunk in chunks), strict=True)
            yield Packed(format, *map(np.concatenate, parts)).select(order)


def read_rows(tensor: LazyTensor, transposed: bool, numbers: Host, inputs: int) -> Iterator[Host]:
    """In chunks that depend only on `inputs`. A file is mapped anew, so its pages do not add up."""
    whole = tensor.read()
    for run in _split(numbers, CHUNK_ELEMENTS // inputs):
        whole = tensor.read() if isinstance(whole, np.memmap) else whole
        matrices = np.asarray(whole.swapaxes(-1, -2) if transposed else whole)
        for chunk in _split(run, _WEIGHTS_AT_ONCE // inputs):
            yield matrices[np.unravel_index(chunk, matrices.shape[:-1])]


def swapped(shape: tuple[int, ...], transposed: bool) -> tuple[int, ...]:
    return (*shape[:-2], *shape[-2:][::-1]) if transposed else shape


def _split(numbers: Host, size: int) -> list[Host]:
    size = max(1, size)
    return [numbers[start : start + size] for start in range(0, len(numbers), size)]


@functools.lru_cache(maxsize=4)  # A stack of experts is read once for each of them.
def _count_from(first: int, shape: tuple[int, ...]) -> Host:
    return np.arange(first, first + math.prod(shape)).reshape(shape)


def _dequantized(
    shape: tuple[int, ...], format: Format, transposed: bool, packed_rows: PackedRows, first: slice
) -> Host:
    """That slice of the first axis."""
    if not format.is_supported:
        raise InputError(
            f"Weights in {format.bits}-bit {format.mode} with groups of {format.group_size} run "
            "only on MLX ranks. Pass --backend mlx, or use a model in affine or mxfp4."
        )
    *rows, inputs = swapped(shape, transposed)
    of_inputs = transposed and len(shape) == 2
    numbers = np.arange(math.prod(rows)).reshape(rows)[slice(None) if of_inputs else first]
    values, done = np.empty((numbers.size, inputs), np.float32), 0
    for chunk in packed_rows(numbers.ravel()):
        values[done : done + len(chunk.words)] = dequantize(chunk)
        done += len(chunk.words)
    values = values.reshape(*numbers.shape, inputs)
    values = values.swapaxes(-1, -2) if transposed else values
    return values[first] if of_inputs else values
