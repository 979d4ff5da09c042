"""The torch side of `mlxcluster.models.modules.ModuleView`."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from mlxcluster.arrays import Host, Params
from mlxcluster.models.segments import Context, Role, Tensor


class _Location(NamedTuple):
    holder: dict[str, Any]  # A module's parameters, or its buffers.
    key: str
    owner: nn.Module


class ModuleView:
    def __init__(self, module: nn.Module) -> None:
        self._locations: dict[str, list[_Location]] = {}
        self._constants: list[_Location] = []
        self.tensors: dict[str, Tensor] = {}
        names: dict[int, str] = {}
        for path, owner in module.named_modules():
            for holder in (owner._parameters, owner._buffers):
                for key, x in holder.items():
                    if x is None:
                        continue
                    location, role = _Location(holder, key, owner), _role(owner, key, x)
                    if role is None:
                        self._constants.append(location)
                        continue
                    # A tied tensor keeps its first name.
                    name = names.setdefault(id(x), f"{path}.{key}".lstrip("."))
                    self._locations.setdefault(name, []).append(location)
                    self.tensors[name] = Tensor(tuple(x.shape), role)

    def read(self, name: str) -> Host:
        holder, key, _ = self._locations[name][0]
        return holder[key].detach().to("cpu", torch.float32, copy=True).contiguous().numpy()

    def write(self, name: str, value: Host) -> None:
        holder, key, _ = self._locations[name][0]
        with torch.no_grad():
            holder[key].copy_(torch.tensor(value))

    def names(self, part: nn.Module) -> tuple[str, ...]:
        inside = set(part.modules())
        return tuple(
            name
            for name, locations in self._locations.items()
            if any(s.owner in inside for s in locations)
        )

    def chain(self, part: Any) -> Sequence[Any] | None:
        return list(part) if type(part).forward is nn.Sequential.forward else None

    @contextlib.contextmanager
    def bound(self, part: nn.Module, context: Context, tensors: Params) -> Iterator[Params]:
        device = torch.device(context.xp.device)
        for holder, key, _ in self._constants:
            holder[key] = holder[key].to(device)
        # Batch norm changes its statistics in place.
        buffers = {n: x.clone() for n, x in tensors.items() if self.tensors[n].role == "buffer"}
        locations = [(name, location) for name in tensors for location in self._locations[name]]
        before = [location.holder[location.key] for _, location in locations]
        modes = [] if context.training else [m for m in part.modules() if m.training]
        _seed(device, context.seed)
        try:
            for module in modes:
                module.training = False
            for name, location in locations:
                x = (buffers if name in buffers else tensors)[name]
                # Its kernels want their weights in the dtype of their statistics.
                is_norm = isinstance(location.owner, nn.modules.batchnorm._BatchNorm)
                location.holder[location.key] = x.float() if is_norm else x
            yield buffers
            buffers |= {
                name: location.holder[location.key]
                for name, location in locations
                if name in buffers
            }
        finally:
            for (_, location), x in zip(locations, before, strict=True):
                location.holder[location.key] = x
            for module in modes:
                module.training = True


def _role(owner: nn.Module, key: str, x: torch.Tensor) -> Role | None:
    """None for counters, masks and tables, which stay in the module."""
    if not x.is_floating_point():
        return None
    if key in owner._parameters:
        return "trainable" if x.requires_grad else "frozen"
    is_state = key not in owner._non_persistent_buffers_set and bool(x.isfinite().all())
    return "buffer" if is_state else None


def _seed(device: torch.device, seed: int) -> None:
    """`torch.manual_seed` visits every kind of device, which takes longer than a small layer."""
    if device.type == "cpu":
        torch.default_generator.manual_seed(seed)
    else:
        torch.manual_seed(seed)
