"""Lossy encodings of a flat float32 vector, for slow links."""

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from mlxcluster.arrays import Host

BLOCK = 256


class Codec(Protocol):
    def encode(self, x: Host) -> list[Host]: ...
    def decode(self, parts: list[Host], size: int) -> Host: ...

    def bytes_per_value(self) -> float: ...


class Int8:
    """Blockwise int8: each block of 256 values has its own scale, so an outlier affects few."""

    def encode(self, x: Host) -> list[Host]:
        blocks = np.pad(x, (0, -x.size % BLOCK)).reshape(-1, BLOCK)
        scales = np.abs(blocks).max(1, keepdims=True) / np.float32(127)
        levels = np.rint(blocks / np.where(scales > 0, scales, np.float32(1)))
        return [levels.clip(-127, 127).astype(np.int8).reshape(-1)[: x.size], scales]

    def decode(self, parts: list[Host], size: int) -> Host:
        levels, scales = parts
        return (np.pad(levels, (0, -size % BLOCK)).reshape(-1, BLOCK) * scales).reshape(-1)[:size]

    def bytes_per_value(self) -> float:
        return 1 + 4 / BLOCK


@dataclass(frozen=True)
class TopK:
    """Top-k sparsification: the values of largest magnitude, in bfloat16, and their indices."""

    fraction: float

    def encode(self, x: Host) -> list[Host]:
        left_out = x.size - math.ceil(self.fraction * x.size)
        places = np.argpartition(np.abs(x), left_out)[left_out:] if x.size else np.zeros(0, int)
        return [places.astype(np.uint32), x[places].astype("bfloat16")]

    def decode(self, parts: list[Host], size: int) -> Host:
        x = np.zeros(size, np.float32)
        x[parts[0]] = parts[1]
        return x

    def bytes_per_value(self) -> float:
        return 6 * self.fraction


def codec_for(name: str, topk_fraction: float) -> Codec | None:
    codecs: dict[str, Codec] = {"int8": Int8(), "topk": TopK(topk_fraction)}
    return codecs.get(name)
