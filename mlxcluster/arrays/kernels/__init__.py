"""Kernels in C for Linux CPUs, on float32 arrays in host memory. All callers can do without them.

Decoding is bound by reading the weights and by the cost of each small operation. So weights that
were saved as bfloat16 are read as that, and a layer is one call. The sums are those of float32.
"""

import ctypes
import functools
import logging
import math
import struct
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mlxcluster.arrays.kernels.build import build, for_this_cpu
from mlxcluster.arrays.protocol import Host
from mlxcluster.errors import first_line

log = logging.getLogger(__name__)

_CACHE_LINE = 64
_FLOAT32 = np.dtype(np.float32)
_ARRAY, _SIZE = ctypes.c_void_p, ctypes.c_int64
_SIGNATURES: dict[str, list[Any]] = {
    "dense": 3 * [_ARRAY] + [_SIZE],
    "rotate": 4 * [_ARRAY] + 3 * [_SIZE],
    "rms_norm": 3 * [_ARRAY] + 2 * [_SIZE] + [ctypes.c_float],
    "swiglu": 3 * [_ARRAY] + [_SIZE],
    "attend": 8 * [_ARRAY] + 8 * [_SIZE],
}


@functools.cache
def load_kernels() -> "Kernels | None":
    if sys.platform != "linux":
        return None
    try:
        return Kernels(build(for_this_cpu()))
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        said = (getattr(error, "stderr", None) or b"").decode(errors="replace").strip()
        log.info(
            "Sampling is about half as fast as it could be, since the CPU kernels did not build "
            f"({said.splitlines()[0] if said else first_line(error)}). Install gcc, or set CC."
        )
        return None


def fits_bfloat16(weight: Host) -> bool:
    """Whether these are float32 values that lose nothing by it. Most that do show in one row."""
    if weight.dtype != np.float32:
        return False
    bits = weight.view(np.uint32)
    return not any(np.bitwise_or.reduce(part, None) & 0xFFFF for part in (bits[0], bits))


class Kernels:
    def __init__(self, path: Path) -> None:
        self.library = ctypes.CDLL(str(path))
        self.lanes = ctypes.c_int32.in_dll(self.library, "lanes").value
        for name, arguments in _SIGNATURES.items():
            function = getattr(self.library, name)
            function.argtypes, function.restype = arguments, None

    def rms_norm(self, weight: Host, eps: float, x: Host) -> Host:
        (size,), x = weight.shape, _floats(x)
        y = np.empty(x.shape, np.float32)
        inputs = _at(x, *x.shape[:-1], size), _at(weight, size)
        self.library.rms_norm(*inputs, _address(y), x.size // size, size, eps)
        return y

    def swiglu(self, gate: Host, x: Host) -> Host:
        y = np.empty(x.shape, np.float32)
        self.library.swiglu(_at(gate, *x.shape), _at(x, *x.shape), _address(y), y.size)
        return y

    def rotate(self, cos_n1d: Host, signed_sin_n1d: Host, x_nhd: Host) -> Host:
        (n, h, d), y = x_nhd.shape, np.empty(x_nhd.shape, np.float32)
        inputs = _at(x_nhd, n, h, d), _at(cos_n1d, n, 1, d), _at(signed_sin_n1d, n, 1, d)
        self.library.rotate(*inputs, _address(y), n, h, d)
        return y

    def attend(
        self,
        q_nhrd: Host,
        shared_phld: tuple[Host, Host],
        own_pghcd: tuple[Host, Host],
        cells: Sequence[int],
        prompt_lengths: Sequence[int],
        own_length: int,
    ) -> Host:
        """See decoding.c. The pairs are of keys and values."""
        q, length = _floats(q_nhrd), shared_phld[0].shape[2]
        (n, h, r, d), (p, g, _, c, _) = q.shape, own_pghcd[0].shape
        if min(cells) < 0 or max(cells) >= p * g or max(prompt_lengths) > length or own_length > c:
            raise IndexError("attention would read beyond its keys")
        y = np.empty(q.shape, np.float32)
        self.library.attend(
            _address(q),
            *(_at(x, p, h, length, d) for x in shared_phld),
            *(_at(x, p, g, h, c, d) for x in own_pghcd),
            struct.pack(f"{n}i", *cells),
            struct.pack(f"{p}i", *prompt_lengths),
            _address(y),
            *(n, g, h, r, d, length, c, own_length),
        )
        return y


class Panels:
    """A weight that `fits_bfloat16`, laid out as product.c reads it. It has half the bytes."""

    def __init__(self, kernels: Kernels, weight_oi: Host) -> None:
        self.kernels, lanes = kernels, kernels.lanes
        self.outputs, self.inputs = weight_oi.shape
        bits = weight_oi.view(np.uint32)
        if padding := -self.outputs % (2 * lanes):
            bits = np.pad(bits, ((0, padding), (0, 0)))
        halves = bits.reshape(-1, 2, lanes, self.inputs).transpose(1, 0, 3, 2)
        self.words = _aligned(halves.shape[1:])
        self.words[:] = halves[0] >> 16 | halves[1]

    def transposed(self) -> "Panels":
        words = self.words.transpose(1, 0, 2)
        bits = np.concatenate([words << 16, words & 0xFFFF0000], -1).reshape(self.inputs, -1)
        return Panels(self.kernels, bits[:, : self.outputs].view(np.float32))


class Dense:
    """`x @ weight.T + bias + x @ lora[0] @ lora[1]`."""

    def __init__(
        self, panels: Panels, bias: Host | None = None, lora: tuple[Host, Host] | None = None
    ) -> None:
        i, o = self._inputs, self._outputs = panels.inputs, panels.outputs
        down, up = (_floats(lora[0].T), _floats(lora[1])) if lora else (None, None)
        r = 0 if up is None else len(up)
        parts = (bias, o), (down, r, i), (up, r, o)
        addresses = [0 if x is None else _at(x, *shape) for x, *shape in parts]
        self._layer = struct.pack("4P3q", _address(panels.words), *addresses, i, o, r)
        self._pointed_at, self._kernel = (panels, parts), panels.kernels.library.dense

    def __call__(self, x_ni: Host) -> Host:
        x, n = _floats(x_ni), len(x_ni)
        y = np.empty((n, self._outputs), np.float32)
        self._kernel(self._layer, _at(x, n, self._inputs), _address(y), n)
        return y


def _floats(x: Host) -> Host:
    return np.ascontiguousarray(x, np.float32)


def _at(x: Host, *shape: int) -> int:
    """The address of an array that is just what a kernel takes it for."""
    if x.shape != shape or x.dtype != _FLOAT32 or not x.flags.c_contiguous:
        raise ValueError(f"expected a contiguous float32{shape}, not {x.dtype}{x.shape}")
    return _address(x)


def _address(x: Host) -> int:
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(x))  # Several times faster.
    except (TypeError, ValueError):  # It is read-only, or empty.
        return x.ctypes.data


def _aligned(shape: tuple[int, ...]) -> Host:
    size = math.prod(shape)
    spare = np.empty(size + _CACHE_LINE // 4, np.uint32)
    return spare[-spare.ctypes.data % _CACHE_LINE // 4 :][:size].reshape(shape)
