"""The MLX side of `modules.ModuleView`."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from mlxcluster.arrays import Host, Params, attach
from mlxcluster.backends.mlx.setup import mx, nn
from mlxcluster.models.segments import Context, Role, Tensor


class _Location(NamedTuple):
    """Where an array lies. A module is a dict, and may hold lists and dicts of arrays."""

    holder: Any
    key: str | int
    owner: Any  # The nearest module.


class ModuleView:
    def __init__(self, module: Any) -> None:
        self._xp = attach("mlx")
        self._locations: dict[str, list[_Location]] = {}
        self._axes: dict[str, tuple[int, ...]] = {}
        self.tensors: dict[str, Tensor] = {}
        names: dict[int, str] = {}
        for path, location, is_frozen in _walk(module, module, (), False):
            x = location.holder[location.key]
            name = names.setdefault(id(x), path)  # A tied array keeps its first name.
            self._locations.setdefault(name, []).append(location)
            shape = tuple(x.shape)
            if axes := self._xp.channels_first(location.owner).get(str(location.key)):
                self._axes[name], shape = axes, tuple(shape[axis] for axis in axes)
            is_buffer = isinstance(location.owner, nn.BatchNorm) and "running" in str(location.key)
            role: Role = "buffer" if is_buffer else "frozen" if is_frozen else "trainable"
            self.tensors[name] = Tensor(shape, role)

    def read(self, name: str) -> Host:
        holder, key, _ = self._locations[name][0]
        host = self._xp.to_host(holder[key].astype(mx.float32))
        return host.transpose(self._axes.get(name) or range(host.ndim)).copy()

    def write(self, name: str, value: Host) -> None:
        holder, key, _ = self._locations[name][0]
        mx.eval(x := self._native(name, mx.array(value)).astype(holder[key].dtype))
        for holder, key, _ in self._locations[name]:
            holder[key] = x

    def names(self, part: Any) -> tuple[str, ...]:
        inside = set(map(id, part.modules())) if isinstance(part, nn.Module) else set()
        return tuple(
            name
            for name, locations in self._locations.items()
            if any(id(location.owner) in inside for location in locations)
        )

    def chain(self, part: Any) -> Sequence[Any] | None:
        return part.layers if type(part).__call__ is nn.Sequential.__call__ else None

    @contextlib.contextmanager
    def bound(self, part: Any, context: Context, tensors: Params) -> Iterator[Params]:
        locations = [(name, location) for name in tensors for location in self._locations[name]]
        before = [location.holder[location.key] for _, location in locations]
        modes = [(m, m.training) for m in part.modules()] if isinstance(part, nn.Module) else []
        buffers: Params = {}
        mx.random.seed(context.seed)
        try:
            for module, training in modes:
                module._set_training_mode(training and context.training)
            for name, location in locations:
                location.holder[location.key] = self._native(name, tensors[name])
            yield buffers
            for name, location in locations:
                if self.tensors[name].role == "buffer":
                    buffers[name] = location.holder[location.key]
        finally:
            for (_, location), x in zip(locations, before, strict=True):
                location.holder[location.key] = x
            for module, training in modes:
                module._set_training_mode(training)

    def _native(self, name: str, x: Any) -> Any:
        return x.transpose(np.argsort(self._axes[name]).tolist()) if name in self._axes else x


def _walk(
    holder: Any, owner: Any, path: tuple[str, ...], frozen: bool
) -> Iterator[tuple[str, _Location, bool]]:
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        if str(key).startswith("_"):
            continue
        # torch calls a Sequential's first weight 0.weight, and MLX layers.0.weight.
        here = path if isinstance(holder, nn.Sequential) and key == "layers" else (*path, str(key))
        is_frozen = frozen or (holder is owner and key in owner._no_grad)
        if isinstance(value, mx.array) and mx.issubdtype(value.dtype, mx.floating):
            yield ".".join(here), _Location(holder, key, owner), is_frozen
        elif isinstance(value, dict | list):
            is_module = isinstance(value, nn.Module)
            yield from _walk(value, value if is_module else owner, here, is_frozen)
