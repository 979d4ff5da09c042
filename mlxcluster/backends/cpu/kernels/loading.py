"""Getting the kernels, and trusting them only once they have agreed with NumPy on this machine."""

import functools
import logging
import sys
from collections.abc import Iterator

import numpy as np

from mlxcluster.arrays.protocol import Host
from mlxcluster.backends.cpu.kernels.build import NoKernels, build, for_this_cpu
from mlxcluster.backends.cpu.kernels.dense import Dense, Panels, QuantizedMatrix
from mlxcluster.backends.cpu.kernels.library import Kernels
from mlxcluster.lm.quantization import dequantize, quantize

log = logging.getLogger(__name__)


@functools.cache
def load_kernels() -> Kernels | None:
    try:
        return open_kernels() if sys.platform == "linux" else None
    except NoKernels as error:
        log.info(f"Sampling is slower than it could be, without the CPU kernels. {error}")
        return None


def open_kernels() -> Kernels:
    kernels = Kernels(build(for_this_cpu()))
    for name, found, expected in _trials(kernels):
        if not np.allclose(found, expected, atol=1e-4 * np.abs(expected).max()):
            raise NoKernels(f"As compiled here, `{name}` is wrong. Please report this.")
    return kernels


def _trials(kernels: Kernels) -> Iterator[tuple[str, Host, Host]]:
    """Large enough for threads, for two blocks each way, and for a panel's edge."""
    generator = np.random.default_rng(0)

    def normal(*shape: int) -> Host:
        return generator.standard_normal(shape, np.float32)

    x, weight, bias = normal(101, 770), np.round(8 * normal(37, 770)), normal(37)
    down, up = normal(770, 5), normal(5, 37)
    found = Dense(Panels(kernels, weight), bias, (down, up))(x)
    yield "dense", found, x @ (weight.T + down @ up) + bias
    packed = quantize(normal(37, 832), 4)
    for transposed, matrix in ((False, dequantize(packed).T), (True, dequantize(packed))):
        rows = normal(7, len(matrix))
        found = Dense(QuantizedMatrix(kernels, packed, transposed=transposed))(rows)
        yield "quantized", found, rows @ matrix
    spread = np.sqrt((x * x).mean(1, keepdims=True) + 1)
    yield "rms_norm", kernels.rms_norm(x[0], 1, x), x / spread * x[0]
    yield "swiglu", kernels.swiglu(x, -x), -x * x / (1 + np.exp(-x))

    q, (cos, sin) = normal(2, 3, 64), normal(2, 2, 1, 64)
    yield "rotate", kernels.rotate(cos, sin, q), q * cos + np.roll(q, 32, -1) * sin
    (keys, values), slots = normal(2, 160, 1, 64), generator.permutation(160)[:150]
    found = kernels.attend(q, keys, values, kernels.visible([(slots, 1), (slots, 1)]))
    odds = np.exp(q @ keys[slots, 0].T / 8)
    yield "attend", found, odds / odds.sum(-1, keepdims=True) @ values[slots, 0]
