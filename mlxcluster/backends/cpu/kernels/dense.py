"""Frozen linear layers, on dense.c."""

import math
import struct

import numpy as np

from mlxcluster.arrays.protocol import Host
from mlxcluster.backends.cpu.kernels.library import Kernels, address, at, floats
from mlxcluster.lm.quantization import MXFP4, Packed

_CACHE_LINE = 64
_SCALES = ("float32", "bfloat16", "float16", "uint8")  # In the order of quantized.h.
_WEIGHTS_AT_ONCE = 1 << 16  # So that laying them out takes little memory.


def fits_bfloat16(weight: Host) -> bool:
    """Whether these are float32 values that lose nothing by it. Others show in the first row."""
    if weight.dtype != np.float32:
        return False
    bits = weight.view(np.uint32)
    return not any(np.bitwise_or.reduce(part, None) & 0xFFFF for part in (bits[0], bits))


class Panels:
    """A weight that `fits_bfloat16`, laid out as dense.c reads it. It has half the bytes."""

    def __init__(self, kernels: Kernels, weight_oi: Host) -> None:
        self.kernels, lanes = kernels, kernels.lanes
        self.outputs, self.inputs = weight_oi.shape
        width = 2 * lanes
        self.words = _aligned((-(-self.outputs // width), self.inputs, lanes))
        at_once = max(1, _WEIGHTS_AT_ONCE // (width * self.inputs))
        for first in range(0, len(self.words), at_once):
            bits = weight_oi[first * width : (first + at_once) * width].view(np.uint32)
            if padding := -len(bits) % width:
                bits = np.pad(bits, ((0, padding), (0, 0)))
            low, high = bits.reshape(-1, 2, lanes, self.inputs).transpose(1, 0, 3, 2)
            self.words[first : first + at_once] = low >> 16 | high

    def weight_io(self) -> Host:
        words = self.words.transpose(1, 0, 2)
        bits = np.empty((*words.shape[:2], 2, words.shape[2]), np.uint32)
        np.left_shift(words, 16, out=bits[:, :, 0])
        np.bitwise_and(words, np.uint32(0xFFFF0000), out=bits[:, :, 1])
        return bits.reshape(self.inputs, -1).view(np.float32)[:, : self.outputs]


class QuantizedMatrix:
    """A view of a matrix in MLX's own layout, or of its transpose, as quantized.c reads it."""

    def __init__(self, kernels: Kernels, packed: Packed, *, transposed: bool = False) -> None:
        self.kernels, self._pointed_at = kernels, packed
        (rows, columns), (group_size, bits, _) = packed.shape, packed.format
        self.outputs, self.inputs = (columns, rows) if transposed else (rows, columns)
        words, scales, *biases = parts = packed.parts.values()
        fits = words.shape == (rows, columns * bits // 32) and words.itemsize == 4
        fits &= all((x.shape, x.dtype) == (scales.shape, scales.dtype) for x in biases)
        fits &= (scales.dtype == np.uint8) == (not biases) == (packed.format == MXFP4)
        if not (fits and packed.format.is_supported and all(x.flags.c_contiguous for x in parts)):
            raise ValueError(f"expected a contiguous matrix in {packed.format}")
        addresses = [x.ctypes.data for x in (words, scales, *(biases or [scales]))]
        sizes = rows, columns, bits, group_size, _SCALES.index(scales.dtype.name), transposed
        self.struct = bytearray(struct.pack("3P6q", *addresses, *sizes))


class Dense:
    """`x @ weight.T + bias + x @ lora[0] @ lora[1]`."""

    def __init__(
        self,
        matrix: Panels | QuantizedMatrix,
        bias: Host | None = None,
        lora: tuple[Host, Host] | None = None,
        *,
        threaded: bool = True,
    ) -> None:
        i, o = self._inputs, self._outputs = matrix.inputs, matrix.outputs
        down, up = (floats(lora[0].T), floats(lora[1])) if lora else (None, None)
        r = 0 if up is None else len(up)
        parts = (bias, o), (down, r, i), (up, r, o)
        addresses = [0 if x is None else at(x, *shape) for x, *shape in parts]
        if isinstance(matrix, Panels):
            weights = address(matrix.words), 0
        else:
            weights = 0, address(matrix.struct)
        self._layer = struct.pack("5P4q", *weights, *addresses, i, o, r, threaded)
        self._pointed_at, self._kernel = (matrix, parts), matrix.kernels.library.dense

    def __call__(self, x_ni: Host) -> Host:
        x, n = floats(x_ni), len(x_ni)
        y = np.empty((n, self._outputs), np.float32)
        self._kernel(self._layer, at(x, n, self._inputs), address(y), n)
        return y


def _aligned(shape: tuple[int, ...]) -> Host:
    size = math.prod(shape)
    spare = np.empty(size + _CACHE_LINE // 4, np.uint32)
    return spare[-spare.ctypes.data % _CACHE_LINE // 4 :][:size].reshape(shape)
