"""Calling the kernels, and only on arrays that they will not overrun."""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mlxcluster.arrays.protocol import Host

_FLOAT32 = np.dtype(np.float32)
_ARRAY, _SIZE = ctypes.c_void_p, ctypes.c_int64
_SIGNATURES: dict[str, list[Any]] = {
    "dense": 3 * [_ARRAY] + [_SIZE],
    "rotate": 4 * [_ARRAY] + 3 * [_SIZE],
    "rms_norm": 3 * [_ARRAY] + 2 * [_SIZE] + [ctypes.c_float],
    "swiglu": 3 * [_ARRAY] + [_SIZE],
    "attend": 7 * [_ARRAY] + 5 * [_SIZE],
}


class Visible(NamedTuple):
    """The slots that each query sees, as `attend` in decoding.c takes them."""

    slots: Host
    firsts_n: Host
    counts_n: Host
    last_slot: int
    longest: int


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

    def visible(self, spans: Sequence[tuple[Host, int]]) -> Visible:
        """From each sequence's slots, and how many of its last tokens are queries."""
        firsts = np.cumsum([0, *(len(slots) for slots, _ in spans)])[:-1]
        counts = [np.arange(len(slots) - queries, len(slots)) + 1 for slots, queries in spans]
        parts = (
            np.concatenate([slots for slots, _ in spans]),
            np.repeat(firsts, [queries for _, queries in spans]),
            np.concatenate(counts),
        )
        slots, firsts, counts_n = (part.astype(np.int32) for part in parts)
        if slots.min() < 0 or counts_n.min() < 1:
            raise IndexError("attention would read before its keys")
        return Visible(slots, firsts, counts_n, int(slots.max()), int(counts_n.max()))

    def attend(self, q_nhd: Host, keys_shd: Host, values_shd: Host, visible: Visible) -> Host:
        (s, h, d), n, y = keys_shd.shape, len(visible.counts_n), np.empty(q_nhd.shape, np.float32)
        if visible.last_slot >= s:
            raise IndexError("attention would read beyond its keys")
        r = q_nhd.shape[1] // h
        inputs = at(q_nhd, n, h * r, d), at(keys_shd, s, h, d), at(values_shd, s, h, d)
        lists = map(address, (visible.slots, visible.firsts_n, visible.counts_n))
        self.library.attend(*inputs, *lists, address(y), n, h, r, d, visible.longest)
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
