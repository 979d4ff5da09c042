"""The NumPy side of the array protocol, and the reference for the other two."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes  # noqa: F401  (registers the dtype name "bfloat16")
import numpy as np

from mlxcluster.arrays import spares
from mlxcluster.arrays.protocol import Array, Host

# Cached, since NumPy computes a dtype's name on each access, which slows small collectives.
_name_of = functools.cache(lambda dtype: str(dtype.name))


class NumpyArrays:
    name = "numpy"
    device = "cpu"
    as_cpu = True

    def asarray(self, host: Host) -> Array:
        return host.astype(np.float32) if host.dtype == np.float64 else host

    def adopt(self, host: Host) -> Array:
        return host

    def staging(self, elements: int, dtype: str) -> tuple[Host, Callable[[], Array]]:
        host = spares.empty(elements, dtype)
        return host, lambda: host

    def to_host(self, x: Array) -> Host:
        host = np.asarray(x, order="C")
        return host if host.dtype.isnative else host.astype(host.dtype.newbyteorder())

    def channels_first(self, model: Any) -> dict[str, tuple[int, ...]]:
        return {}

    def eval(self, *pytrees: Any) -> None:
        pass

    def launch(self, *pytrees: Any) -> None:
        pass

    def download(self, arrays: dict[str, Host]) -> Callable[[], dict[str, Host]]:
        return lambda: arrays

    def dtype(self, x: Array) -> str:
        return _name_of(np.asarray(x).dtype)

    def astype(self, x: Array, dtype: str) -> Array:
        return x.astype(dtype, copy=False)

    def zeros(self, shape: Sequence[int], dtype: str = "float32") -> Array:
        return np.zeros(shape, dtype)

    def arange(self, stop: int) -> Array:
        return np.arange(stop, dtype=np.int32)

    def concat(self, xs: Sequence[Array], axis: int = 0) -> Array:
        return np.concatenate(xs, axis)

    def unstack(self, x: Array) -> Sequence[Array]:
        return list(x)

    def transpose(self, x: Array, axes: Sequence[int]) -> Array:
        return np.transpose(x, axes)

    def take(self, x: Array, indices: Array, axis: int = 0) -> Array:
        return np.take(x, indices, axis)

    def take_along(self, x: Array, indices: Array) -> Array:
        return np.take_along_axis(x, indices, -1)

    def where(self, condition: Array, x: Array, y: Array | float) -> Array:
        return np.where(condition, x, np.asarray(y, x.dtype))

    def minimum(self, x: Array, y: Array) -> Array:
        return np.minimum(x, y)

    def clip(self, x: Array, low: float, high: float) -> Array:
        return np.clip(x, low, high).astype(x.dtype, copy=False)

    def exp(self, x: Array) -> Array:
        return np.exp(x)

    def expm1(self, x: Array) -> Array:
        return np.expm1(x)

    def log(self, x: Array) -> Array:
        return np.log(x)

    def sqrt(self, x: Array) -> Array:
        return np.sqrt(x)

    def sum(self, x: Array, axis: int | None = None) -> Array:
        return np.sum(x, axis)

    def argmax(self, x: Array) -> Array:
        return np.argmax(x, -1)

    def sort(self, x: Array) -> Array:
        return np.sort(x, -1)

    def cumsum(self, x: Array) -> Array:
        return np.cumsum(x, -1)

    def logsumexp(self, x: Array) -> Array:
        peak = x.max(-1, keepdims=True)
        return np.log(np.exp(x - peak).sum(-1)) + peak[..., 0]

    def softmax(self, x: Array) -> Array:
        weights = np.exp(x - x.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True)
