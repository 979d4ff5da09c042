"""The MLX backend on Linux CPUs, where `exp` is a scalar loop and the fused kernels are not fused.

`power` goes to the C library and takes half as long as `exp`, and nothing is computed twice.
"""

import math

from mlxcluster.arrays.mlx_backend import MlxBackend
from mlxcluster.arrays.mlx_setup import mx
from mlxcluster.arrays.protocol import Array


def _shifted_exp(x: Array) -> tuple[Array, Array]:
    x = x.astype(mx.float32)
    peak = x.max(-1, keepdims=True)
    return mx.power(math.e, x - peak), peak


def _softmax(x: Array) -> Array:
    weights, _ = _shifted_exp(x)
    return (weights / weights.sum(-1, keepdims=True)).astype(x.dtype)


def _softmax_vjp(x: Array, cotangent: Array, output: Array) -> Array:
    weighted = cotangent * output
    return weighted - output * weighted.sum(-1, keepdims=True)


def _logsumexp(x: Array) -> tuple[Array, Array]:
    """With its terms, which the gradient needs again."""
    weights, peak = _shifted_exp(x)
    return (mx.log(weights.sum(-1, keepdims=True)) + peak)[..., 0].astype(x.dtype), weights


def _logsumexp_vjp(x: Array, cotangents: list[Array], outputs: list[Array]) -> Array:
    weights = outputs[1]
    return (weights * (cotangents[0] / weights.sum(-1))[..., None]).astype(x.dtype)


class MlxCpuBackend(MlxBackend):
    def __init__(self) -> None:
        super().__init__()
        self._softmax, self._logsumexp = (
            mx.custom_function(_softmax),
            mx.custom_function(_logsumexp),
        )
        self._softmax.vjp(_softmax_vjp)
        self._logsumexp.vjp(_logsumexp_vjp)

    def softmax(self, x: Array) -> Array:
        return self._softmax(x)

    def logsumexp(self, x: Array) -> Array:
        return self._logsumexp(x)[0]
