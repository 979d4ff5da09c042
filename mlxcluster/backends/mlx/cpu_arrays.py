"""The MLX backend on Linux CPUs, where `exp` is a scalar loop and the fused kernels are not fused.

Here `exp` is a polynomial that the compiler can vectorize, and gradients reuse its results.
"""

import functools
import math
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from mlxcluster.arrays.protocol import CAUSAL, Array
from mlxcluster.backends.mlx.arrays import MlxBackend
from mlxcluster.backends.mlx.attention import fused
from mlxcluster.backends.mlx.setup import mx, nn

Pair = tuple[Array, Array]


@functools.partial(mx.compile, shapeless=True)
def _exp_parts(x: Array) -> Pair:
    """e^x is 2^r times 2^n, with r within 1/2. The second comes as a float32's bits."""
    y = mx.minimum(mx.maximum(x * math.log2(math.e), -127.0), 127.0)
    biased_n = (y + 127.5).astype(mx.int32)
    r, series = y - (biased_n - 127).astype(mx.float32), 0.0
    for k in reversed(range(7)):
        series = series * r + math.log(2) ** k / math.factorial(k)
    return series, biased_n * (1 << 23)


def _exp(x: Array) -> Array:
    """To about 1e-6, and exactly 0 below -88."""
    fraction, bits = _exp_parts(x.astype(mx.float32))
    return fraction * bits.view(mx.float32)


def _shifted_exp(x: Array) -> tuple[Array, Array]:
    x = x.astype(mx.float32)
    peak = x.max(-1, keepdims=True)
    return _exp(x - peak), peak


def _softmax(x: Array) -> Array:
    weights, _ = _shifted_exp(x)
    return (weights * (1 / weights.sum(-1, keepdims=True))).astype(x.dtype)


def _softmax_vjp(x: Array, cotangent: Array, output: Array) -> Array:
    return output * (cotangent - _row_dots(cotangent, output))


def _row_dots(x: Array, y: Array) -> Array:
    return (x * y).sum(-1, keepdims=True)


def _log_softmax_at(x_nv: Array, indices_n1: Array) -> tuple[Array, Array, Array]:
    """With the softmax's terms and their sum, which the gradient needs again."""
    weights, peak = _shifted_exp(x_nv)
    total = weights.sum(-1, keepdims=True)
    chosen = mx.take_along_axis(x_nv, indices_n1, -1)
    return (chosen - peak - mx.log(total))[:, 0].astype(x_nv.dtype), weights, total


def _log_softmax_at_vjp(inputs: Pair, cotangents: list[Array], outputs: list[Array]) -> Pair:
    (x_nv, indices_n1), cotangent, (_, weights, total) = inputs, cotangents[0], outputs
    spread = weights * (-cotangent[:, None] / total)
    gradient = spread.at[mx.arange(x_nv.shape[0]), indices_n1[:, 0]].add(cotangent)
    return gradient.astype(x_nv.dtype), mx.zeros_like(indices_n1)


def _swiglu(gate: Array, x: Array) -> Pair:
    sigmoid = 1 / (1 + _exp(-gate))
    return (gate * sigmoid * x).astype(x.dtype), sigmoid.astype(x.dtype)


def _swiglu_vjp(inputs: Pair, cotangents: Pair, outputs: Pair) -> Pair:
    (gate, x), (output, sigmoid) = inputs, outputs
    return cotangents[0] * (sigmoid * (x - output) + output), cotangents[0] * gate * sigmoid


_GELU_SCALE, _GELU_CUBIC = math.sqrt(8 / math.pi), 0.044715


@functools.partial(mx.compile, shapeless=True)
def _gelu(x: Array) -> Array:
    """As its tangent at `x`, so that the backward pass is one product.

    A model may compile this into a function of its own, which rules out `_exp` and a custom vjp.
    """
    at = mx.stop_gradient(x).astype(mx.float32)
    linear, square = _GELU_SCALE * at, _GELU_CUBIC * at * at
    sigmoid = 1 / (2 + _expm1(linear * (-1 - square)))  # (1 + tanh(u)) / 2 is the sigmoid of 2u.
    slope = sigmoid * (1 + (1 - sigmoid) * linear * (1 + 3 * square))
    return (at * sigmoid + (x - at) * slope).astype(x.dtype)


def _expm1(x: Array) -> Array:
    """A series at x / 64, doubled six times. To about 1e-6 within 16 of zero."""
    r, series = mx.clip(x / 64, -1.0, 1.0), 0.0
    for k in range(6, 0, -1):
        series = (series + 1 / math.factorial(k)) * r
    for _ in range(6):
        series = series * (series + 2)
    return series


def replace_gelu(model: Any) -> None:
    """In the files that define an mlx-lm model. MLX's own takes five times as long."""
    for name in {kind.__module__ for m in model.modules() for kind in type(m).__mro__}:
        names = vars(sys.modules[name])
        if name.startswith("mlx_lm.") and names.get("nn") is nn:
            names["nn"] = SimpleNamespace(**vars(nn) | {"gelu_approx": _gelu})


def _differentiable(f: Callable[..., Any], vjp: Callable[..., Any]) -> Callable[..., Any]:
    function = mx.custom_function(f)
    function.vjp(vjp)
    return function


class MlxCpuBackend(MlxBackend):
    QUERIES_AT_ONCE = 64

    def __init__(self) -> None:
        super().__init__()
        self._attend = self._attend_by_blocks
        self._softmax = _differentiable(_softmax, _softmax_vjp)
        self._log_softmax_at = _differentiable(_log_softmax_at, _log_softmax_at_vjp)
        self._swiglu = _differentiable(_swiglu, _swiglu_vjp)

    def softmax(self, x: Array) -> Array:
        return self._softmax(x)

    def log_softmax_at(self, x_nv: Array, indices_n1: Array) -> Array:
        return self._log_softmax_at(x_nv, indices_n1)[0]

    def swiglu(self, gate: Array, x: Array) -> Array:
        return self._swiglu(gate, x)[0]

    def gelu(self, x: Array) -> Array:
        return _gelu(x)

    def _attend_by_blocks(
        self, q_bhtd: Array, k_bhsd: Array, v_bhsd: Array, mask: Any, scale: float, sinks: Any
    ) -> Array:
        """A block of queries at a time, so that most of a causal mask's half is never computed."""
        (b, h, t, d), (_, key_heads, s, _) = q_bhtd.shape, k_bhsd.shape
        if sinks is not None or t == 1:  # So little to add up that fewer operations win.
            return fused(q_bhtd, k_bhsd, v_bhsd, mask, scale, sinks)
        q = (q_bhtd * scale).reshape(b, key_heads, -1, t, d)
        if mask is not CAUSAL:
            scores = q.reshape(b, key_heads, -1, d) @ k_bhsd.swapaxes(-1, -2)
            weights = self.softmax(scores.reshape(b, h, t, s) + mask)
            return (weights.reshape(b, key_heads, -1, s) @ v_bhsd).reshape(b, h, t, -1)
        parts, past = [], s - t
        for start in range(0, t, self.QUERIES_AT_ONCE):
            end = min(start + self.QUERIES_AT_ONCE, t)
            keys, values = k_bhsd[:, :, None, : past + end], v_bhsd[:, :, None, : past + end]
            future = mx.triu(mx.full((end - start, past + end), -mx.inf, q.dtype), past + start + 1)
            scores = q[..., start:end, :] @ keys.swapaxes(-1, -2) + future
            parts.append(self.softmax(scores) @ values)
        return mx.concatenate(parts, -2).reshape(b, h, t, -1)
