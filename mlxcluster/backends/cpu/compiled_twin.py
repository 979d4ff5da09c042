"""The NumPy twin on the CPU kernels, for the rows of shared prompts."""

import functools
from typing import Any

import numpy as np

from mlxcluster.arrays import Array, Backend, Host, Params
from mlxcluster.backends.cpu.kernels import Dense, Kernels
from mlxcluster.backends.cpu.numpy_twin import Describe, Linear, Norm, NumpyTwin
from mlxcluster.lm.backend import Layer, ModelBackend
from mlxcluster.lm.mixers import Attention, Grid

_GROWTH_TOKENS = 16


class _CompiledAttention(Attention):
    """For one new token a row. The rows' cache is written in place, and grows when it is full."""

    _network: Any

    def extend(
        self, x_nd: Array, rotate: Layer, grid: Grid, shared: Params, own: Params
    ) -> tuple[Array, Params]:
        q_nhd, k_nhd, v_nhd = self._project(x_nd, rotate)
        (p, g, _), (n, h, d) = grid.shape, k_nhd.shape
        length = int(own["lengths"][0]) if own else 0
        own = own or dict.fromkeys(("keys", "values"), np.empty((p, g, h, 0, d), np.float32))
        keys, values = _with_room(own["keys"], length), _with_room(own["values"], length)
        cells = np.array(grid.cells)
        keys.reshape(p * g, h, -1, d)[cells, :, length] = k_nhd
        values.reshape(p * g, h, -1, d)[cells, :, length] = v_nhd
        mixed = self._network.kernels.attend(
            q_nhd.reshape(n, h, -1, d),
            (shared["keys"], shared["values"]),
            (keys, values),
            grid.cells,
            grid.prompt_lengths,
            length + 1,
        )
        memory = {"keys": keys, "values": values, "lengths": np.array([length + 1] * p)}
        return self._part(self._family.out)(mixed.reshape(n, -1)), memory


class CompiledTwin(NumpyTwin):
    """The weights of its linear layers are `Panels`."""

    attention = _CompiledAttention

    def __init__(
        self, network: ModelBackend, xp: Backend, describe: Describe, kernels: Kernels
    ) -> None:
        super().__init__(network, xp, describe)
        self.kernels, self._rotate, self._swiglu = kernels, kernels.rotate, kernels.swiglu

    def _linear(self, layer: Linear) -> Layer:
        return Dense(*layer)

    def _norm(self, norm: Norm) -> Layer:
        return functools.partial(self.kernels.rms_norm, *norm)


def _with_room(cache_pghcd: Host, length: int) -> Host:
    if length < cache_pghcd.shape[3]:
        return cache_pghcd
    return np.pad(cache_pghcd, [(0, _GROWTH_TOKENS * (axis == 3)) for axis in range(5)])
