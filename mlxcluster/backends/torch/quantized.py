"""Quantized weights, unpacked a tensor at a time."""

import functools

import numpy as np

from mlxcluster.arrays import Host
from mlxcluster.arrays.streamed import LazyTensor
from mlxcluster.lm.weight_mapping import Tensors

_FP4 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).astype(np.float32).ravel()
# The two values in each byte, the low bits first.
_PAIRS = np.stack([np.tile(_FP4, 16), np.repeat(_FP4, 16)], -1)


def unpacked_mxfp4(stored: Tensors) -> Tensors:
    """gpt-oss's experts as its unquantized repo would have them. bfloat16 holds them exactly."""
    tensors = dict(stored)
    for name in [key.removesuffix("_blocks") for key in stored if key.endswith("_blocks")]:
        blocks, scales = tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales")
        experts, outputs, groups, size = blocks.shape
        read = functools.partial(_unpack, blocks, scales)
        tensors[name] = LazyTensor((experts, groups * size * 2, outputs), "bfloat16", read)
    return tensors


def _unpack(blocks: LazyTensor, scales: LazyTensor) -> Host:
    experts = []
    for packed, exponents in zip(blocks.read(), scales.read(), strict=True):
        values = np.ldexp(_PAIRS[packed], exponents[..., None, None].astype(np.int32) - 127)
        experts.append(values.reshape(len(packed), -1).T.astype("bfloat16"))
    return np.stack(experts)
