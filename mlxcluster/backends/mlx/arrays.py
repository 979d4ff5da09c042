"""The MLX side of the array protocol."""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from mlxcluster.arrays.flat import with_buffers
from mlxcluster.arrays.protocol import (
    CAUSAL,
    Array,
    Backend,
    Host,
    Params,
    Pullback,
    takes_cpu_path,
)
from mlxcluster.backends.mlx.attention import Attend, by_blocks, fused, sparing, widened
from mlxcluster.backends.mlx.hardware import working_set_bytes
from mlxcluster.backends.mlx.setup import mx, nn
from mlxcluster.errors import InputError

# Every batch has new shapes, so an unbounded cache of freed buffers only grows.
CACHE_BYTES = 1 << 30
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)

needs_no_gradient = ContextVar("needs_no_gradient", default=False)


def create(device: str) -> Backend:
    if device not in ("auto", "cpu", "gpu"):
        raise InputError(f"MLX has no device {device!r}. Pass --device cpu or gpu.")
    if device == "gpu" and not mx.is_available(mx.gpu):
        raise InputError("MLX finds no GPU on this machine. Pass --device cpu.")
    if device != "auto":
        mx.set_default_device(getattr(mx, device))
    if sys.platform == "linux" and MlxBackend().as_cpu:
        from mlxcluster.backends.mlx.cpu_arrays import MlxCpuBackend

        mx.set_cache_limit(0)  # Here the heap keeps freed memory, and for any shape.
        return MlxCpuBackend()
    mx.set_cache_limit(CACHE_BYTES)
    if limit := working_set_bytes():
        mx.set_wired_limit(limit)  # Or macOS pages a large model out between steps.
    return MlxBackend()


def attach(device: str) -> Backend:
    return MlxBackend()


def _mlx_dtype(name: str) -> Any:
    return mx.bool_ if name == "bool" else getattr(mx, name)


@functools.partial(mx.compile, shapeless=True)
def _adamw(
    weight: Array, mean: Array, square: Array, grad: Array, numbers: list[Array]
) -> tuple[Array, Array, Array]:
    """The numbers come as arrays, or each new rate would compile another kernel."""
    beta1, rest1, beta2, rest2, eps, rate, decay = numbers
    mean = beta1 * mean + rest1 * grad
    square = beta2 * square + rest2 * grad * grad
    return decay * weight - rate * mean / (mx.sqrt(square) + eps), mean, square


class MlxBackend:
    name = "mlx"
    capture: Any = None

    def __init__(self) -> None:
        self.device = "gpu" if mx.default_device() == mx.gpu else "cpu"
        self.as_cpu = takes_cpu_path(self.device)
        self._attend: Attend = fused
        self.compile: Callable[[Callable[..., Any]], Callable[..., Any]] | None = mx.compile

    def fast_bfloat16(self) -> bool:
        return self.device == "gpu"

    def asarray(self, host: Host) -> Array:
        if host.dtype.name == "bfloat16":
            return mx.array(host.view(np.uint16)).view(mx.bfloat16)
        return mx.array(host, mx.float32 if host.dtype == np.float64 else None)

    def adopt(self, host: Host) -> Array:
        if host.dtype == np.float64 and self.device == "cpu":
            return mx.array(host, mx.float64)
        return self.asarray(host)

    def staging(self, elements: int, dtype: str) -> tuple[Host, Callable[[], Array]]:
        if dtype == "float64" or (self.device == "gpu" and sys.platform != "darwin"):
            host = np.empty(elements, dtype)
            return host, lambda: self.adopt(host)
        # MLX copies whatever it is given, but NumPy may write to memory that MLX already owns.
        bits = mx.contiguous(self.zeros([elements], "uint16" if dtype == "bfloat16" else dtype))
        mx.eval(bits)
        return np.asarray(bits).view(dtype), lambda: bits.view(_mlx_dtype(dtype))

    def channels_first(self, model: Any) -> dict[str, tuple[int, ...]]:
        axes = {}
        for path, module in model.named_modules():
            if isinstance(module, _CONVOLUTIONS + _TRANSPOSED):
                last = module.weight.ndim - 1
                channels = (last, 0) if isinstance(module, _TRANSPOSED) else (0, last)
                axes[f"{path}.weight".lstrip(".")] = (*channels, *range(1, last))
        return axes

    def to_host(self, x: Array) -> Host:
        if x.dtype == mx.bfloat16:
            return self.to_host(x.view(mx.uint16)).view("bfloat16")
        return np.asarray(x, order="C")

    def eval(self, *pytrees: Any) -> None:
        mx.eval(with_buffers(pytrees))

    def launch(self, *pytrees: Any) -> None:
        (mx.eval if self.as_cpu else mx.async_eval)(with_buffers(pytrees))

    def download(self, arrays: Params) -> Callable[[], dict[str, Host]]:
        self.launch(arrays)
        return lambda: {name: self.to_host(x) for name, x in arrays.items()}

    def dtype(self, x: Array) -> str:
        return str(x.dtype).removeprefix("mlx.core.")

    def astype(self, x: Array, dtype: str) -> Array:
        return x.astype(_mlx_dtype(dtype))

    def zeros(self, shape: Sequence[int], dtype: str = "float32") -> Array:
        return mx.zeros(shape, _mlx_dtype(dtype))

    def arange(self, stop: int) -> Array:
        return mx.arange(stop)

    def concat(self, xs: Sequence[Array], axis: int = 0) -> Array:
        return mx.concatenate(list(xs), axis)

    def unstack(self, x: Array) -> Sequence[Array]:
        return mx.unstack(x)

    def transpose(self, x: Array, axes: Sequence[int]) -> Array:
        return mx.transpose(x, axes)

    def take(self, x: Array, indices: Array, axis: int = 0) -> Array:
        return mx.take(x, indices, axis)

    def take_along(self, x: Array, indices: Array) -> Array:
        return mx.take_along_axis(x, indices, -1)

    def where(self, condition: Array, x: Array, y: Array | float) -> Array:
        return mx.where(condition, x, y)

    def minimum(self, x: Array, y: Array) -> Array:
        return mx.minimum(x, y)

    def clip(self, x: Array, low: float, high: float) -> Array:
        return mx.clip(x, low, high)

    def exp(self, x: Array) -> Array:
        return mx.exp(x)

    def expm1(self, x: Array) -> Array:
        return mx.expm1(x)

    def log(self, x: Array) -> Array:
        return mx.log(x)

    def sqrt(self, x: Array) -> Array:
        return mx.sqrt(x)

    def sum(self, x: Array, axis: int | None = None) -> Array:
        return mx.sum(x, axis)

    def argmax(self, x: Array) -> Array:
        return mx.argmax(x, -1)

    def sort(self, x: Array) -> Array:
        return mx.sort(x, -1)

    def cumsum(self, x: Array) -> Array:
        return mx.cumsum(x, -1)

    def logsumexp(self, x: Array) -> Array:
        return mx.logsumexp(x, -1)

    def softmax(self, x: Array) -> Array:
        return mx.softmax(x, -1, precise=True)

    def seed(self, seed: int) -> None:
        mx.random.seed(seed % 2**64)

    @contextlib.contextmanager
    def inference(self) -> Iterator[None]:
        token = needs_no_gradient.set(True)
        try:
            yield
        finally:
            needs_no_gradient.reset(token)

    def log_softmax_at(self, x_nv: Array, indices_n1: Array) -> Array:
        return self.take_along(x_nv, indices_n1)[:, 0] - self.logsumexp(x_nv)

    def relu(self, x: Array) -> Array:
        return mx.maximum(x, 0)

    def gelu(self, x: Array) -> Array:
        return nn.gelu_approx(x)

    def swiglu(self, gate: Array, x: Array) -> Array:
        return nn.silu(gate) * x

    def layer_norm(self, x: Array, weight: Array, bias: Array, eps: float) -> Array:
        return mx.fast.layer_norm(x, weight, bias, eps)

    def rms_norm(self, x: Array, weight: Array, eps: float) -> Array:
        return mx.fast.rms_norm(x, weight, eps)

    def batch_norm(
        self, x_nhwc: Array, weight: Array, bias: Array, eps: float
    ) -> tuple[Array, Array, Array]:
        x = x_nhwc.reshape(-1, x_nhwc.shape[-1]).astype(mx.float32)
        centred = x - (mean := x.mean(0))
        variance = (centred * centred).mean(0)
        y = centred * (weight * mx.rsqrt(variance + eps)) + bias
        unbiased = variance * (len(x) / (len(x) - 1))
        y_nhwc = y.astype(x_nhwc.dtype).reshape(x_nhwc.shape)
        return y_nhwc, mx.stop_gradient(mean), mx.stop_gradient(unbiased)

    def conv2d(self, x_nhwc: Array, weight_oihw: Array, stride: int, padding: int) -> Array:
        return mx.conv2d(x_nhwc, weight_oihw.transpose(0, 2, 3, 1), stride, padding)

    def max_pool(self, x_nhwc: Array, size: int, stride: int, padding: int) -> Array:
        return nn.MaxPool2d(size, stride, padding)(x_nhwc)

    def attention(
        self,
        q_bhtd: Array,
        k_bhsd: Array,
        v_bhsd: Array,
        mask: Any = CAUSAL,
        scale: float | None = None,
        sinks_h: Array | None = None,
    ) -> Array:
        scale = scale or q_bhtd.shape[-1] ** -0.5
        attend = self._attend
        # MLX has its fused kernel only on a GPU and outside a gradient. Elsewhere it rounds scores.
        if self.as_cpu:
            attend = functools.partial(widened, attend)
        elif not needs_no_gradient.get():
            attend = functools.partial(by_blocks, functools.partial(widened, attend))
        return sparing(attend, q_bhtd, k_bhsd, v_bhsd, mask, scale, sinks_h)

    def fused_adamw(
        self, old: Sequence[Array], grad: Array, step: int, *, lr: float, **constants: float
    ) -> Sequence[Array] | None:
        """On a CPU, compiling would take a C++ compiler and a second."""
        if self.as_cpu:
            return None
        beta1, beta2 = constants["beta1"], constants["beta2"]
        unbias = math.sqrt(1 - beta2**step)
        rate, decay = lr * unbias / (1 - beta1**step), 1 - lr * constants["weight_decay"]
        numbers = beta1, 1 - beta1, beta2, 1 - beta2, constants["eps"] * unbias, rate, decay
        return _adamw(*old, grad, [*map(mx.array, numbers)])

    def stop_gradient(self, x: Array) -> Array:
        return mx.stop_gradient(x)

    def value_and_grad(
        self, f: Callable[[Params], tuple[Array, Params]], params: Params
    ) -> tuple[tuple[Array, Params], Params]:
        return mx.value_and_grad(f)(params)

    def vjp(
        self,
        f: Callable[..., Sequence[Array]],
        primals: Sequence[Array],
        cotangents: Sequence[Array],
    ) -> tuple[list[Array], list[Array]]:
        return mx.vjp(lambda *xs: list(f(*xs)), list(primals), list(cotangents))

    def with_pullback(
        self, f: Callable[[Params], Params], inputs: Params
    ) -> tuple[Params, Pullback]:
        """MLX differentiates only a whole call. But it is lazy, so the backward pass is built now
        on placeholders, whose memory gets the cotangents before anything reads it.

        Evaluating the outputs within the call would instead keep every intermediate array.
        """
        placeholders: Params = {}

        def product(inputs: Params) -> tuple[Array, Params]:
            outputs = f(inputs)
            for name, y in outputs.items():
                placeholders[name] = mx.array(np.full(y.shape, np.nan, np.float32))
            terms = (mx.sum(y * placeholders[name]) for name, y in outputs.items())
            return sum(terms, mx.zeros(())), outputs

        def pullback(cotangents: Params) -> Params:
            for name, placeholder in placeholders.items():
                given = self.to_host(cotangents[name]) if name in cotangents else 0
                np.asarray(placeholder)[...] = given
            return gradients

        (_, outputs), gradients = mx.value_and_grad(product)(inputs)
        return outputs, pullback
