"""Batch norm over all ranks' examples together, on any device. torch's own needs CUDA."""

import functools
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from mlxcluster import Group
from mlxcluster.errors import Misuse


def synchronize_batch_norms(model: nn.Module, group: Group, *, every_one: bool) -> bool:
    """Convert the model's batch norms, and return whether there were any.

    torch's SyncBatchNorm is always converted, since it would find no process group.
    """
    kind = _BatchNorm if every_one else nn.SyncBatchNorm
    layers: dict[str, Any] = {n: m for n, m in model.named_modules() if isinstance(m, kind)}
    for name, layer in layers.items():
        if type(layer).forward not in (_BatchNorm.forward, nn.SyncBatchNorm.forward):
            raise Misuse(
                f"Cannot synchronize {name}: a {type(layer).__name__} has its own forward."
            )
        layer.forward = functools.partial(_forward, layer, _Shared(group))
    return bool(layers)


class _Shared:
    """Holds the group, and drops it in a copy of the model, which then normalizes alone."""

    def __init__(self, group: Group | None = None) -> None:
        self.group = group

    def __reduce__(self) -> tuple[Any, ...]:
        return _Shared, ()


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, group: Group) -> torch.Tensor:
        ctx.group = group
        return group.all_reduce(x)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return ctx.group.all_reduce(grad), None


_sum_over_ranks: Any = _Sum.apply


def _forward(layer: Any, shared: _Shared, x: torch.Tensor) -> torch.Tensor:
    if not layer.training or shared.group is None:
        return type(layer).forward(layer, x)
    axes, shape = [0, *range(2, x.ndim)], [1, -1] + [1] * (x.ndim - 2)
    wide = x if x.dtype == torch.float64 else x.float()
    mine = torch.cat([wide.sum(axes), wide.new_tensor([x.numel() // x.shape[1]])])
    totals = _sum_over_ranks(mine, shared.group)
    count = totals[-1].detach()
    mean = totals[:-1] / count
    # In two passes, since E[x^2] - E[x]^2 cancels badly when the mean is large.
    centred = wide - mean.view(shape)
    variance = _sum_over_ranks(centred.square().sum(axes), shared.group) / count
    if layer.track_running_stats:
        with torch.no_grad():
            layer.num_batches_tracked += 1
            rate = 1 / int(layer.num_batches_tracked) if layer.momentum is None else layer.momentum
            layer.running_mean.lerp_(mean.to(layer.running_mean.dtype), rate)
            unbiased = variance * count / (count - 1).clamp(min=1)
            layer.running_var.lerp_(unbiased.to(layer.running_var.dtype), rate)
    y = centred * torch.rsqrt(variance + layer.eps).view(shape)
    y = y if layer.weight is None else y * layer.weight.view(shape)
    return (y if layer.bias is None else y + layer.bias.view(shape)).to(x.dtype)
