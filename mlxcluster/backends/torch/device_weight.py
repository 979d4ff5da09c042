"""A quantized weight in torch's own operations, which is how a GPU multiplies by it."""

import functools
from typing import NamedTuple

import numpy as np
import torch

from mlxcluster.arrays import Array, Backend
from mlxcluster.backends.cpu.quantized import Runs
from mlxcluster.lm.quantization import FP4_VALUES, Format, Packed, quantize

_WEIGHTS_AT_ONCE = 1 << 24
_FEW_ROWS = 32  # torch's int4 product is made for decoding, and reads the weight again for more.
_INNER_TILES = 8  # Of 16 inputs each.
_INT4_TOLERANCE = 0.02


class DeviceWeight(NamedTuple):
    """As `Packed`, with its words as octets."""

    format: Format
    octets: Array
    scaling: tuple[Array, ...]

    @classmethod
    def of(cls, packed: Packed, xp: Backend) -> "DeviceWeight":
        words, *scaling = packed.parts.values()
        return cls(packed.format, xp.adopt(words.view(np.uint8)), tuple(map(xp.adopt, scaling)))

    def select(self, index: int | slice | Array) -> "DeviceWeight":
        return DeviceWeight(self.format, self.octets[index], tuple(x[index] for x in self.scaling))

    def dequantize(self, dtype: torch.dtype) -> Array:
        scales, *biases = (x.float()[..., None] for x in self.scaling)
        codes = self._codes().reshape(*scales.shape[:-1], self.format.group_size)
        if biases:
            values = torch.addcmul(biases[0], codes.float(), scales)
        else:
            values = _fp4_values(codes.device)[codes.int()] * torch.exp2(scales - 127)
        return values.flatten(-2).to(dtype)

    def multiply(self, x_ni: Array, runs: Runs | None = None, *, transposed: bool = False) -> Array:
        """`x @ weight.T`, or `x @ weight` for the backward pass."""
        if runs is not None:
            experts, counts = zip(*runs, strict=True)
            groups = zip(map(self.select, experts), x_ni.split(counts), strict=True)
            return torch.cat([weight.multiply(x, transposed=transposed) for weight, x in groups])
        if not transposed and self._suits_int4(x_ni):
            return self._int4_product(x_ni)
        step = max(1, _WEIGHTS_AT_ONCE * self.format.bits // (8 * self.octets.shape[1]))
        chunks = [slice(start, start + step) for start in range(0, len(self.octets), step)]
        weights = ((rows, self.select(rows).dequantize(x_ni.dtype)) for rows in chunks)
        if transposed:
            terms = ((x_ni[:, rows] @ weight).float() for rows, weight in weights)
            return functools.reduce(torch.add, terms).to(x_ni.dtype)
        return torch.cat([x_ni @ weight.T for _, weight in weights], 1)

    def _codes(self) -> Array:
        bits = self.format.bits
        if bits == 8:
            return self.octets
        if 8 % bits == 0:
            return torch.stack([self.octets >> i for i in range(0, 8, bits)], -1) & (1 << bits) - 1
        octets = self.octets.unflatten(-1, (-1, bits)).short()  # Eight codes in each.
        pairs = octets | octets.roll(-1, -1) << 8
        codes = [pairs[..., i // 8] >> i % 8 for i in range(0, 8 * bits, bits)]
        return torch.stack(codes, -1) & (1 << bits) - 1

    def _suits_int4(self, x_ni: Array) -> bool:
        (rows, inputs), (group_size, bits, mode) = x_ni.shape, self.format
        fits = 0 < rows <= _FEW_ROWS and inputs % (16 * _INNER_TILES) == len(self.octets) % 32 == 0
        is_int4 = (bits, mode, x_ni.dtype) == (4, "affine", torch.bfloat16)
        return fits and is_int4 and _int4_works(x_ni.device, group_size)

    def _int4_product(self, x_ni: Array) -> Array:
        """Its layout is made for each call, since a second copy would double the memory.

        torch reads an octet's high half first, so each pair of inputs is swapped. Its weight is
        `(code - 8) * scale + zero`.
        """
        scales, biases = (x.float().T for x in self.scaling)
        scaling = torch.stack([scales, biases + 8 * scales], -1).to(x_ni.dtype).contiguous()
        swapped_ni = x_ni.unflatten(1, (-1, 2)).flip(2).flatten(1).contiguous()
        tiles = torch._convert_weight_to_int4pack(self.octets, _INNER_TILES)
        return torch._weight_int4pack_mm(swapped_ni, tiles, self.format.group_size, scaling)


@functools.cache
def _fp4_values(device: torch.device) -> Array:
    return torch.from_numpy(FP4_VALUES).to(device)


@functools.cache
def _int4_works(device: torch.device, group_size: int) -> bool:
    """These operators are private, so they are tried once against the unpacked weight."""
    # Older GPUs lack the kernels, and a failed launch would surface in some later operation.
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        return False
    weight, x = np.split(np.random.default_rng(0).standard_normal((67, 256), np.float32), [64])
    packed = quantize(weight, 4, group_size)
    words, *scaling = packed.parts.values()
    octets, *parts = (torch.from_numpy(p).to(device) for p in (words.view(np.uint8), *scaling))
    trial = DeviceWeight(packed.format, octets, tuple(parts))
    x_ni = torch.from_numpy(x).to(device, torch.bfloat16)
    expected = x_ni.float() @ trial.dequantize(torch.float32).T
    try:
        error = trial._int4_product(x_ni).float() - expected
        return bool(error.norm() <= _INT4_TOLERANCE * expected.norm())
    except (AttributeError, RuntimeError):
        return False
