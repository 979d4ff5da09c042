"""Random matrices in each quantized format."""

import numpy as np

from mlxcluster.lm.quantization import MXFP4, Format, Packed

FORMATS = [*map(Format, (32, 128, 64, 32, 64, 128), (2, 3, 4, 5, 6, 8)), MXFP4]


def random_packed(format, scales_dtype, *shape):
    generator, (*rows, inputs) = np.random.default_rng(0), shape
    words = generator.integers(1 << 32, size=(*rows, inputs * format.bits // 32), dtype=np.uint32)
    groups = *rows, inputs // format.group_size
    if format == MXFP4:
        return Packed(format, words, generator.integers(120, 130, groups, np.uint8))
    return Packed(format, words, *generator.standard_normal((2, *groups)).astype(scales_dtype))
