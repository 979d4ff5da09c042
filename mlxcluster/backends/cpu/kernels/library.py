"""Calling the kernels, and only on arrays that they will not overrun."""

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from mlxcluster.arrays.protocol import Host

_FLOAT32 = np.dtype(np.float32)
_ARRAY, _SIZE = ctypes.c_void_p, ctypes.c_int64
_SIGNATURES: dict[str, list[Any]] = {
    "dense": 3 * [_ARRAY] + [_SIZE],
    "rotate": 4 * [_ARRAY] + 3 * [_SIZE],
    "rms_norm": 3 * [_ARRAY] + 2 * [_SIZE] + [ctypes.c_float],
    "swiglu": 3 * [_ARRAY] + [_SIZE],
    "attend": 8 * [_ARRAY] + 8 * [_SIZE],
}


class Kernels:
    def __init__(self, library: ctypes.CDLL) -> None:
        self.library = library
        self.lanes = ctypes.c_int32.in_dll(self.library, "lanes").value
        for name, arguments in _SIGNATURES.items():
            function = getattr(self.library, name)
            function.argtypes, function.restype = arguments, None

    def rms_norm(self, weight: Host, eps: float, x: Host) -> Host:
        (size,), x = weight.shape, floats(x)
        y = np.empty(x.shape, np.float32)
        inputs = at(x, *x.shape[:-1], size), at(weight, size)
        self.library.rms_norm(*inputs, address(y), x.size // size, size, eps)
        return y

    def swiglu(self, gate: Host, x: Host) -> Host:
        y = np.empty(x.shape, np.float32)
        self.library.swiglu(at(gate, *x.shape), at(x, *x.shape), address(y), y.size)
        return y

    def rotate(self, cos_n1d: Host, signed_sin_n1d: Host, x_nhd: Host) -> Host:
        (n, h, d), y = x_nhd.shape, np.empty(x_nhd.shape, np.float32)
        inputs = at(x_nhd, n, h, d), at(cos_n1d, n, 1, d), at(signed_sin_n1d, n, 1, d)
        self.library.rotate(*inputs, address(y), n, h, d)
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
        q, length = floats(q_nhrd), shared_phld[0].shape[2]
        (n, h, r, d), (p, g, _, c, _) = q.shape, own_pghcd[0].shape
        if min(cells) < 0 or max(cells) >= p * g or max(prompt_lengths) > length or own_length > c:
            raise IndexError("attention would read beyond its keys")
        y = np.empty(q.shape, np.float32)
        self.library.attend(
            address(q),
            *(at(x, p, h, length, d) for x in shared_phld),
            *(at(x, p, g, h, c, d) for x in own_pghcd),
            struct.pack(f"{n}i", *cells),
            struct.pack(f"{p}i", *prompt_lengths),
            address(y),
            *(n, g, h, r, d, length, c, own_length),
        )
        return y


def floats(x: Host) -> Host:
    return np.ascontiguousarray(x, np.float32)


def at(x: Host, *shape: int) -> int:
    """The address of an array that is just what a kernel takes it for."""
    if x.shape != shape or x.dtype != _FLOAT32 or not x.flags.c_contiguous:
        raise ValueError(f"expected a contiguous float32{shape}, not {x.dtype}{x.shape}")
    return address(x)


def address(x: Any) -> int:
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(x))  # Several times faster.
    except (TypeError, ValueError):  # It is read-only, or empty.
        return x.ctypes.data
