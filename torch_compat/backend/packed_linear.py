"""Frozen linear layers on x86 CPUs, with their weights laid out for oneDNN once.

The default kernels rearrange the weight on every call, which is most of the time that
decoding a few rows takes. These are the operators that torch.compile uses when it freezes a
model. They are private, so a torch without them keeps its usual layers.
"""

import functools
import platform
from typing import Any

import torch

from mlxcluster.arrays import Array

_TYPICAL_ROWS = 8


def pack(layer: torch.nn.Linear, *, tied: bool = False) -> None:
    """Switch the layer over, where that is possible. A `tied` weight stays as it is, since a
    second copy would cost more than it gains; any other is released."""
    if layer.weight.device.type == "cpu" and _is_supported(layer.weight.dtype):
        weight, bias = layer.weight if tied else _reorder(layer.weight), layer.bias
        layer.register_parameter("weight", None)
        layer.forward = lambda x: (  # type: ignore[method-assign,assignment]
            _differentiable(x, weight, bias) if x.requires_grad else _multiply(x, weight, bias)
        )


def _reorder(weight: Array) -> Array:
    return torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)


def _multiply(x: Array, weight: Array, bias: Array | None) -> Array:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Array, weight: Array, bias: Array | None) -> Array:
        ctx.weight = weight
        return _multiply(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Array) -> tuple[Array, None, None]:
        return _multiply(grad.contiguous(), ctx.weight.to_dense().T, None), None, None


_differentiable: Any = _Product.apply


@functools.cache
def _is_supported(dtype: torch.dtype) -> bool:
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return False
    weight = torch.arange(6, dtype=dtype).reshape(2, 3)
    try:
        packed = _reorder(weight)
        product = _multiply(torch.eye(3, dtype=dtype), packed, None)
        return torch.equal(product, weight.T) and torch.equal(packed.to_dense(), weight)
    except (AttributeError, RuntimeError):
        return False
