"""The MLX side of `modules.Adapter`."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from mlxcluster.arrays import Host, Params, attach
from mlxcluster.backends.mlx.setup import mx, nn
from mlxcluster.models.segments import Context, Role, Tensor


class _Slot(NamedTuple):
    """Where an array lies. A module is a dict, and may hold lists and dicts of arrays."""

    holder: Any
    key: str | int
    owner: Any  # The nearest module.


class ModuleAdapter:
    def __init__(self, module: Any) -> None:
        self._xp = attach("mlx")
        self._slots: dict[str, list[_Slot]] = {}
        self._axes: dict[str, tuple[int, ...]] = {}
        self.tensors: dict[str, Tensor] = {}
        names: dict[int, str] = {}
        for path, slot, is_frozen in _walk(module, module, (), False):
            x = slot.holder[slot.key]
            name = names.setdefault(id(x), path)  # A tied array keeps its first name.
            self._slots.setdefault(name, []).append(slot)
            shape = tuple(x.shape)
            if axes := self._xp.channels_first(slot.owner).get(str(slot.key)):
                self._axes[name], shape = axes, tuple(shape[axis] for axis in axes)
            is_buffer = isinstance(slot.owner, nn.BatchNorm) and "running" in str(slot.key)
            role: Role = "buffer" if is_buffer else "frozen" if is_frozen else "trainable"
            self.tensors[name] = Tensor(shape, role)

    def read(self, name: str) -> Host:
        holder, key, _ = self._slots[name][0]
        host = self._xp.to_host(holder[key].astype(mx.float32))
        return host.transpose(self._axes.get(name) or range(host.ndim)).copy()

    def write(self, name: str, value: Host) -> None:
        holder, key, _ = self._slots[name][0]
        mx.eval(x := self._native(name, mx.array(value)).astype(holder[key].dtype))
        for holder, key, _ in self._slots[name]:
            holder[key] = x

    def names(self, part: Any) -> tuple[str, ...]:
        inside = set(map(id, part.modules())) if isinstance(part, nn.Module) else set()
        return tuple(
            name
            for name, slots in self._slots.items()
            if any(id(slot.owner) in inside for slot in slots)
        )

    def chain(self, part: Any) -> Sequence[Any] | None:
        return part.layers if type(part).__call__ is nn.Sequential.__call__ else None

    @contextlib.contextmanager
    def bound(self, part: Any, context: Context, tensors: Params) -> Iterator[Params]:
        slots = [(name, slot) for name in tensors for slot in self._slots[name]]
        before = [slot.holder[slot.key] for _, slot in slots]
        modes = [(m, m.training) for m in part.modules()] if isinstance(part, nn.Module) else []
        buffers: Params = {}
        mx.random.seed(context.seed)
        try:
            for module, training in modes:
                module._set_training_mode(training and context.training)
            for name, slot in slots:
                slot.holder[slot.key] = self._native(name, tensors[name])
            yield buffers
            for name, slot in slots:
                if self.tensors[name].role == "buffer":
                    buffers[name] = slot.holder[slot.key]
        finally:
            for (_, slot), x in zip(slots, before, strict=True):
                slot.holder[slot.key] = x
            for module, training in modes:
                module._set_training_mode(training)

    def _native(self, name: str, x: Any) -> Any:
        return x.transpose(np.argsort(self._axes[name]).tolist()) if name in self._axes else x


def _walk(
    holder: Any, owner: Any, path: tuple[str, ...], frozen: bool
) -> Iterator[tuple[str, _Slot, bool]]:
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        if str(key).startswith("_"):
            continue
        # torch calls a Sequential's first weight 0.weight, and MLX layers.0.weight.
        here = path if isinstance(holder, nn.Sequential) and key == "layers" else (*path, str(key))
        is_frozen = frozen or (holder is owner and key in owner._no_grad)
        if isinstance(value, mx.array) and mx.issubdtype(value.dtype, mx.floating):
            yield ".".join(here), _Slot(holder, key, owner), is_frozen
        elif isinstance(value, dict | list):
            is_module = isinstance(value, nn.Module)
            yield from _walk(value, value if is_module else owner, here, is_frozen)
