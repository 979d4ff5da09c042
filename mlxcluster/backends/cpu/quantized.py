"""Products with a quantized weight in host memory, on the kernels.

With no kernels, a few rows at a time are unpacked in NumPy, which is right but slow.
"""

import functools
from collections.abc import Callable, Iterable

import numpy as np

from mlxcluster.arrays import Host
from mlxcluster.arrays.streamed import row_chunks
from mlxcluster.backends.cpu.kernels import Dense, QuantizedMatrix, load_kernels
from mlxcluster.lm.quantization import Packed, dequantize

# Consecutive rows of the input by their expert: its number, and how many they are.
Runs = Iterable[tuple[int, int]]


class HostWeight:
    """A matrix or a stack of experts, in memory that a framework owns. Nothing is copied."""

    def __init__(self, packed: Packed) -> None:
        self.packed = packed
        self._products: dict[tuple[int | None, bool], Callable[[Host], Host]] = {}

    def multiply(self, x_ni: Host, runs: Runs | None = None, *, transposed: bool = False) -> Host:
        """`x @ weight.T` in float32, or `x @ weight` for the backward pass."""
        if runs is None:
            return self._product(None, transposed)(x_ni)
        results, start = [], 0
        for expert, count in runs:
            results.append(self._product(expert, transposed)(x_ni[start : start + count]))
            start += count
        return np.concatenate(results)

    def _product(self, expert: int | None, transposed: bool) -> Callable[[Host], Host]:
        key = expert, transposed
        if key not in self._products:
            matrix = self.packed if expert is None else self.packed.select(expert)
            if kernels := load_kernels():
                self._products[key] = Dense(QuantizedMatrix(kernels, matrix, transposed=transposed))
            else:
                self._products[key] = functools.partial(_in_numpy, matrix, transposed)
        return self._products[key]


def _in_numpy(matrix: Packed, transposed: bool, x_ni: Host) -> Host:
    chunks = ((rows, dequantize(matrix.select(rows))) for rows in row_chunks(matrix.shape))
    if transposed:
        return functools.reduce(np.add, (x_ni[:, rows] @ weight for rows, weight in chunks))
    return np.concatenate([x_ni @ weight.T for _, weight in chunks], 1)
