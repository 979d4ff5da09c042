"""mlx-lm's quantized layers on a Linux CPU, with their products taken by `HostWeight`.

MLX cannot call out of its lazy graph, so each product evaluates its input, also inside a gradient.
"""

import functools
import itertools
from typing import Any

import numpy as np

from mlxcluster.arrays import Array, Backend
from mlxcluster.backends.mlx.setup import mx, nn

# isort: split
from mlx_lm.models.switch_layers import QuantizedSwitchLinear

from mlxcluster.backends.cpu.quantized import HostWeight, Runs
from mlxcluster.backends.mlx.patching import mix_in
from mlxcluster.lm.quantization import Format, Packed


def run_on_host(library: Any, xp: Backend, dtype: Any) -> None:
    """Of all its quantized layers in a format that we know."""
    mixins = {
        nn.QuantizedLinear: _Linear,
        nn.QuantizedEmbedding: _Embedding,
        QuantizedSwitchLinear: _Experts,
    }
    for layer in library.modules():
        if type(layer) in mixins and _format(layer).is_supported:
            mix_in(layer, mixins[type(layer)])
            vars(layer).update(_to_host=xp.to_host, _dtype=dtype)


class OnHost(nn.Module):  # type: ignore[misc]
    """Its scales and biases stay in the dtype that they came in."""

    def __setitem__(self, name: str, value: Any) -> None:
        if name in ("weight", "scales", "biases"):
            self.__dict__.pop("host", None)
        super().__setitem__(name, value)

    @functools.cached_property
    def host(self) -> HostWeight | None:
        """None while its weight is not loaded, and so is one scalar for all."""
        if not np.asarray(self.weight).flags.c_contiguous:
            return None
        parts = (self[name] for name in ("weight", "scales", "biases") if name in self)
        return HostWeight(Packed(_format(self), *map(self._to_host, parts)))

    def _multiply(self, x: Array, runs: Runs | None = None) -> Array:
        outputs = self.weight.shape[-2]
        if not (host := self.host):
            return mx.full((*x.shape[:-1], outputs), mx.nan, x.dtype)

        def product(x_ni: Array, transposed: bool = False) -> Array:
            rows = np.asarray(x_ni.astype(mx.float32))
            return mx.array(host.multiply(rows, runs, transposed=transposed)).astype(x_ni.dtype)

        function = mx.custom_function(product)
        function.vjp(lambda _, cotangent, __: product(cotangent, transposed=True))
        return function(x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], outputs)


class _Linear(OnHost):
    def __call__(self, x: Array) -> Array:
        return self._multiply(x) + self.bias if "bias" in self else self._multiply(x)


class _Embedding(OnHost):
    def __call__(self, tokens: Array) -> Array:
        scaling = [self[name][tokens] for name in ("scales", "biases") if name in self]
        if self.mode == "affine":  # The rows would be rounded to the scales' dtype.
            scaling = [x.astype(mx.float32) for x in scaling]
        format = _format(self)._asdict()
        return mx.dequantize(self.weight[tokens], *scaling, **format).astype(self._dtype)

    def as_linear(self, x: Array) -> Array:
        return self._multiply(x)


class _Experts(OnHost):
    def __call__(self, x: Array, indices: Array, sorted_indices: bool = False) -> Array:
        """As `mx.gather_qmm`, where each matrix of `x` has one row."""
        leading = mx.broadcast_shapes(x.shape[:-2], indices.shape)
        x_si = mx.broadcast_to(x, (*leading, 1, x.shape[-1])).reshape(-1, x.shape[-1])
        experts_s = np.asarray(mx.broadcast_to(indices, leading)).ravel()
        order_s = experts_s.argsort(kind="stable")
        runs = [(int(e), len(list(run))) for e, run in itertools.groupby(experts_s[order_s])]
        if sorted_indices:
            y_so = self._multiply(x_si, runs)
        else:
            y_so = self._multiply(x_si[mx.array(order_s)], runs)[mx.array(order_s.argsort())]
        if "bias" in self:
            y_so += self.bias[mx.array(experts_s)]
        return y_so.reshape(*leading, 1, -1)


def _format(layer: Any) -> Format:
    return Format(layer.group_size, layer.bits, layer.mode)
