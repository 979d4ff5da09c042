"""Frozen weights that stay packed in MLX's format, as tensors that transformers' layers can hold.

A product unpacks a piece at a time, and its backward pass unpacks again. On a CPU our kernels do
that. On a GPU a few rows go to torch's int4 product, if it proves right there.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from mlxcluster.arrays import Array, Backend
from mlxcluster.backends.cpu.quantized import HostWeight, Runs
from mlxcluster.backends.torch.device_weight import DeviceWeight
from mlxcluster.lm.quantized_tensors import QuantizedTensor


class PackedWeight(torch.Tensor):
    """Linear layers and embeddings use it as it is. Any other operation gets it unpacked."""

    @staticmethod
    def __new__(cls, tensor: QuantizedTensor, xp: Backend, dtype: torch.dtype) -> "PackedWeight":
        device = torch.device(xp.device)
        return cls._make_wrapper_subclass(cls, tensor.shape, dtype=dtype, device=device)

    def __init__(self, tensor: QuantizedTensor, xp: Backend, dtype: torch.dtype) -> None:
        packed, self.transposed, self._dtype = tensor.packed(), tensor.transposed, dtype
        self._on_device = DeviceWeight.of(packed, xp)  # On a CPU, the same memory.
        self.host = HostWeight(packed) if xp.as_cpu else None

    def times(self, x: Array, runs: Runs | None = None) -> Array:
        """What its layer makes of `x`, without a bias. Experts take the `runs` of its rows."""
        x_ni = x.reshape(-1, x.shape[-1])
        multiply = functools.partial(self._multiply, runs)
        y_no = _differentiable(x_ni, multiply) if x.requires_grad else multiply(x_ni, False)
        return y_no if x.ndim == 2 else y_no.view(*x.shape[:-1], y_no.shape[1])

    def _multiply(self, runs: Runs | None, x_ni: Array, transposed: bool) -> Array:
        if not self.host:
            return self._on_device.multiply(x_ni, runs, transposed=transposed)
        y_no = self.host.multiply(x_ni.detach().float().numpy(), runs, transposed=transposed)
        return torch.from_numpy(y_no).to(x_ni.dtype)

    def _unpacked(self) -> Array:
        weight = self._on_device.dequantize(self._dtype)
        return weight.mT.contiguous() if self.transposed else weight

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is functional.linear and _is_packed(args, 1, transposed=False):
            y, bias = args[1].times(args[0]), args[2] if args[2:] else (kwargs or {}).get("bias")
            return y if bias is None else y + bias
        if func is torch.addmm and _is_packed(args, 2, transposed=True) and not kwargs:  # GPT-2.
            return args[0] + args[2].times(args[1])
        if func is functional.embedding and _is_packed(args, 1, transposed=False):
            tokens, weight = args[:2]
            return weight._on_device.select(tokens).dequantize(weight._dtype)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # A view of a normal tensor, as this one is, cannot be an inference tensor.
        with torch.inference_mode(False) if func.is_view else contextlib.nullcontext():
            args, kwargs = tree_map_only(cls, cls._unpacked, (args, kwargs or {}))
        return func(*args, **kwargs)


def _is_packed(args: Any, place: int, *, transposed: bool) -> bool:
    weight = args[place] if place < len(args) else None
    return isinstance(weight, PackedWeight) and weight.transposed == transposed


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x_ni: Array, multiply: Callable[[Array, bool], Array]) -> Array:
        ctx.multiply = multiply
        return multiply(x_ni, False)

    @staticmethod
    def backward(ctx: Any, grad_no: Array) -> tuple[Array, None]:
        return ctx.multiply(grad_no, True), None


_differentiable: Any = _Product.apply
