"""Frozen linear layers on CPUs, with their weights laid out for the kernels once.

The default kernels rearrange the weight on every call, which is most of the time that decoding
a few rows takes. The rest is reading it. So float32 weights that were saved in 16 bits stay so,
and are widened in registers: the same sums from half the bytes. Our own kernels do that for
bfloat16 where they build, and on x86 FBGEMM does for the rest. Other large weights go to the
oneDNN operators that torch.compile uses when it freezes a model.

FBGEMM's and oneDNN's operators are private, so a torch without them keeps its usual layers.
"""

import functools
import os
import platform
import warnings
from collections.abc import Callable
from typing import Any, Protocol

import torch

from mlxcluster.arrays import Array
from mlxcluster.backends.cpu.kernels import Dense, Panels, fits_bfloat16, load_kernels

_TYPICAL_ROWS = 8
# oneDNN takes 0.4 ms to make the code for a new shape. A smaller weight never gains that back.
_LEAST_REORDERED = 512 * 512
_FLOAT32_ROUNDING = 2.0**-24

# oneDNN and torch each keep the code for 1,024 shapes, some 600 MB. Text seldom repeats one.
for _variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_variable, "64")


class _Packed(Protocol):
    def forward(self, x: Array) -> Array: ...
    def backward(self, grad: Array) -> Array: ...
    def unpacked(self) -> Array: ...


def pack(layer: torch.nn.Linear, *, tied: bool = False) -> None:
    """Switch the layer over, where that is possible, and release its weight unless it is `tied`."""
    weight, bias = layer.weight, layer.bias
    if weight.device.type != "cpu":
        return
    packed: _Packed
    is_float32 = weight.dtype == torch.float32
    if is_float32 and fits_bfloat16(weight.numpy()) and (kernels := load_kernels()):
        packed = _Compiled(panels := Panels(kernels, weight.numpy()), bias)
        vars(layer)["panels"] = panels  # For the CPU decoder.
    elif is_float32 and _works(_Halved, weight.dtype) and _fits_float16(weight):
        packed = _Halved(weight, bias)
    elif weight.numel() >= _LEAST_REORDERED and _works(_Reordered, weight.dtype):
        packed = _Reordered(weight, bias, keep=tied)
    else:
        return
    if not tied:
        del layer.weight
        layer.__class__ = _Unpacking
        vars(layer)["packed"] = packed
    layer.forward = lambda x: (  # type: ignore[method-assign,assignment]
        _differentiable(x, packed) if x.requires_grad else packed.forward(x)
    )


class _Unpacking(torch.nn.Linear):
    """Some architectures read a layer's weight instead of calling the layer."""

    @functools.cached_property
    def weight(self) -> Array:  # type: ignore[override]
        return vars(self)["packed"].unpacked()


class _Compiled:
    def __init__(self, panels: Panels, bias: Array | None) -> None:
        self._panels, self._dense = panels, Dense(panels, None if bias is None else bias.numpy())

    def forward(self, x: Array) -> Array:
        rows = self._dense(x.detach().numpy().reshape(-1, x.shape[-1]))
        return torch.from_numpy(rows.reshape(*x.shape[:-1], self._panels.outputs))

    def backward(self, grad: Array) -> Array:
        return self._transposed.forward(grad)

    def unpacked(self) -> Array:
        return torch.from_numpy(self._panels.weight_io()).T

    @functools.cached_property
    def _transposed(self) -> "_Compiled":
        """Only training needs it. The two together take the heap that the float32 weight left."""
        return _Compiled(Panels(self._panels.kernels, self._panels.weight_io()), None)


class _Halved:
    def __init__(self, weight: Array, bias: Array | None) -> None:
        self._weight = torch.ops.quantized.linear_prepack_fp16(weight, bias)

    def forward(self, x: Array) -> Array:
        return torch.ops.quantized.linear_dynamic_fp16(x, self._weight)

    def backward(self, grad: Array) -> Array:
        return self._transposed.forward(grad)

    def unpacked(self) -> Array:
        return torch.ops.quantized.linear_unpack_fp16(self._weight)[0].float()

    @functools.cached_property
    def _transposed(self) -> "_Halved":
        return _Halved(self.unpacked().T, None)


class _Reordered:
    def __init__(self, weight: Array, bias: Array | None, *, keep: bool = False) -> None:
        """A second copy of a weight that is kept anyway would cost more than it gains."""
        reorder = torch.ops.mkldnn._reorder_linear_weight
        self._weight, self._bias = weight if keep else reorder(weight, _TYPICAL_ROWS), bias

    def forward(self, x: Array) -> Array:
        return torch.ops.mkldnn._linear_pointwise(x, self._weight, self._bias, "none", [], "")

    def backward(self, grad: Array) -> Array:
        return _Reordered(self.unpacked().T, None, keep=True).forward(grad.contiguous())

    def unpacked(self) -> Array:
        return self._weight.to_dense()


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Array, packed: _Packed) -> Array:
        ctx.packed = packed
        return packed.forward(x)

    @staticmethod
    def backward(ctx: Any, grad: Array) -> tuple[Array, None]:
        return ctx.packed.backward(grad), None


_differentiable: Any = _Product.apply


def _fits_float16(weight: Array) -> bool:
    """bfloat16 does, but for values under 1e-5. Those lose less than float32's own rounding."""
    return bool(torch.dist(weight.half().float(), weight) <= _FLOAT32_ROUNDING * weight.norm())


@functools.cache
def _works(kind: Callable[[Array, None], _Packed], dtype: torch.dtype) -> bool:
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return False
    weight = torch.arange(6, dtype=dtype).reshape(2, 3)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of deprecation, which torch says once.
            packed = kind(weight, None)
            forward = packed.forward(torch.eye(3, dtype=dtype))
            backward = packed.backward(torch.eye(2, dtype=dtype))
    except (AttributeError, RuntimeError):
        return False
    return torch.equal(forward, weight.T) and torch.equal(backward, weight)
