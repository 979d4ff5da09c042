"""MLX's quantized formats, in NumPy, so that every rank gets the same bits with or without MLX.

A row of a matrix is a little-endian stream of codes, in groups that share a scale. An affine weight
is `code * scale + bias`. An mxfp4 weight is a 4-bit float times a power of two.
"""

from typing import NamedTuple

import ml_dtypes  # noqa: F401  (registers the dtype name "bfloat16")
import numpy as np

from mlxcluster.arrays import Host

GROUP_SIZE = 64
FP4_VALUES = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).astype(np.float32).ravel()
_SMALLEST_SCALE = np.float32(1e-7)


class Format(NamedTuple):
    """Its fields are the keys of a config's `quantization`, and the arguments of MLX's ops."""

    group_size: int
    bits: int
    mode: str = "affine"

    @property
    def is_supported(self) -> bool:
        """MLX ranks also run the others that mlx-lm loads, such as nvfp4."""
        if self.mode == "affine":
            return self.bits in (2, 3, 4, 5, 6, 8) and self.group_size in (32, 64, 128)
        return self == MXFP4


MXFP4 = Format(32, 4, "mxfp4")


class Packed(NamedTuple):
    """A matrix (out, in), after any axis of experts. mxfp4 has no biases."""

    format: Format
    words: Host
    scales: Host
    biases: Host | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.scales.shape[:-1], self.scales.shape[-1] * self.format.group_size

    @property
    def parts(self) -> dict[str, Host]:
        """By their names in an MLX module."""
        parts = {"weight": self.words, "scales": self.scales}
        return parts if self.biases is None else parts | {"biases": self.biases}

    def select(self, index: int | slice | Host) -> "Packed":
        """Some rows of a matrix, or an expert of a stack."""
        return Packed(self.format, *(part[index] for part in self.parts.values()))


def quantize(weight: Host, bits: int, group_size: int = GROUP_SIZE) -> Packed:
    """As `mx.quantize` on a CPU, bit for bit. The scratch is a few float32 copies of `weight`."""
    rows = weight.shape[:-1]
    # With the groups along the last axis, NumPy's inner loops are long.
    values = np.asarray(weight, np.float32).reshape(-1, group_size).T.copy()
    low, high, top = values.min(0), values.max(0), np.float32(2**bits - 1)
    # The extreme that is further from 0 gets code 0, and 0 itself falls on a code too.
    is_low = abs(low) > abs(high)
    edge = np.where(is_low, low, high)
    step = np.maximum((high - low) / top, _SMALLEST_SCALE)
    scales = np.where(is_low, step, -step)
    steps = np.rint(edge / scales)
    np.divide(edge, steps, out=scales, where=steps != 0)
    biases = np.where(steps != 0, edge, np.float32(0))
    values -= biases
    values /= scales
    codes = np.rint(values, out=values).clip(0, top, out=values).astype(np.uint8).T
    scaling = (x.astype(weight.dtype).reshape(*rows, -1) for x in (scales, biases))
    return Packed(Format(group_size, bits), _pack(codes, bits).reshape(*rows, -1), *scaling)


def dequantize(packed: Packed) -> Host:
    """In float32."""
    codes = _unpack(packed.words, packed.format.bits).reshape(*packed.scales.shape, -1)
    if packed.biases is None:
        values = np.ldexp(FP4_VALUES[codes], packed.scales[..., None].astype(np.int32) - 127)
    else:
        values = codes * packed.scales[..., None].astype(np.float32)
        values += packed.biases[..., None].astype(np.float32)
    return values.reshape(packed.shape)


def widen(packed: Packed, format: Format) -> Packed:
    """The same affine weights, with at least as many bits and with groups that are no larger."""
    words, *scaling = packed.parts.values()
    words = _pack(_unpack(words, packed.format.bits), format.bits)
    times = packed.format.group_size // format.group_size
    return Packed(format, words, *(x.repeat(times, -1) for x in scaling))


def _pack(codes: Host, bits: int) -> Host:
    if 8 % bits:
        stream = np.unpackbits(codes[..., None], -1, bits, "little")
        octets = np.packbits(stream.reshape(*codes.shape[:-1], -1), -1, "little")
    else:
        per_octet = 8 // bits
        octets = codes[..., ::per_octet]
        for place in range(1, per_octet):
            octets = octets | codes[..., place::per_octet] * np.uint8(1 << place * bits)
    return np.ascontiguousarray(octets).view(np.uint32)


def _unpack(words: Host, bits: int) -> Host:
    """Eight codes fill `bits` octets."""
    octets = np.ascontiguousarray(words).view(np.uint8).reshape(-1, bits)
    codes = np.empty((len(octets), 8), np.uint8)
    for place in range(8):
        octet, shift = divmod(place * bits, 8)
        code = octets[:, octet] >> shift
        if shift + bits > 8:
            code |= octets[:, octet + 1] << 8 - shift
        codes[:, place] = code & (1 << bits) - 1
    return codes.reshape(*words.shape[:-1], -1)
