"""Frozen linear layers, on dense.c."""

import math
import struct

import numpy as np

from mlxcluster.arrays.protocol import Host
from mlxcluster.backends.cpu.kernels.library import Kernels, address, at, floats

_CACHE_LINE = 64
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


class Dense:
    """`x @ weight.T + bias + x @ lora[0] @ lora[1]`."""

    def __init__(
        self,
        panels: Panels,
        bias: Host | None = None,
        lora: tuple[Host, Host] | None = None,
        *,
        threaded: bool = True,
    ) -> None:
        i, o = self._inputs, self._outputs = panels.inputs, panels.outputs
        down, up = (floats(lora[0].T), floats(lora[1])) if lora else (None, None)
        r = 0 if up is None else len(up)
        parts = (bias, o), (down, r, i), (up, r, o)
        addresses = [0 if x is None else at(x, *shape) for x, *shape in parts]
        self._layer = struct.pack("4P4q", address(panels.words), *addresses, i, o, r, threaded)
        self._pointed_at, self._kernel = (panels, parts), panels.kernels.library.dense

    def __call__(self, x_ni: Host) -> Host:
        x, n = floats(x_ni), len(x_ni)
        y = np.empty((n, self._outputs), np.float32)
        self._kernel(self._layer, at(x, n, self._inputs), address(y), n)
        return y


def _aligned(shape: tuple[int, ...]) -> Host:
    size = math.prod(shape)
    spare = np.empty(size + _CACHE_LINE // 4, np.uint32)
    return spare[-spare.ctypes.data % _CACHE_LINE // 4 :][:size].reshape(shape)
