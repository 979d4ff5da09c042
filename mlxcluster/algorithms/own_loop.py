"""`mlxcluster.DiLoCo`: `diloco` for a program's own loop, with its own optimizer."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mlxcluster.algorithms.diloco import OuterStep
from mlxcluster.algorithms.settings import ParallelSettings
from mlxcluster.collectives import Group
from mlxcluster.models.modules import ModuleView, view_of


class DiLoCo:
    def __init__(
        self,
        group: Group,
        model: Any,
        *,
        local_steps: int = ParallelSettings.local_steps,
        outer_lr: float = ParallelSettings.outer_lr,
        outer_momentum: float = ParallelSettings.outer_momentum,
        compress: str = ParallelSettings.compress,
        topk_fraction: float = ParallelSettings.topk_fraction,
    ) -> None:
        """Starts an MLX or torch module from rank 0's weights."""
        given = {
            "parallel": "diloco",
            "local_steps": local_steps,
            "outer_lr": outer_lr,
            "outer_momentum": outer_momentum,
            "compress": compress,
            "topk_fraction": topk_fraction,
        }
        self._settings = ParallelSettings.merge(ParallelSettings.check(given, "DiLoCo()"))
        self._group, self._module = group, view_of(model)
        self._outer_step = OuterStep(self._settings, group)
        tensors = self._module.tensors
        adopt_leader(self._module, list(tensors), group)
        self._buffers = [name for name in tensors if tensors[name].role == "buffer"]
        self._start = {n: self._module.read(n) for n in tensors if tensors[n].role == "trainable"}
        self._velocity = {name: np.zeros_like(x) for name, x in self._start.items()}
        self._steps, self._weight = 0, 0.0

    def step(self, *, weight: float = 1.0) -> bool:
        """Call after each step of the optimizer. Returns whether the ranks synchronized."""
        self._steps, self._weight = self._steps + 1, self._weight + float(weight)
        if is_due := self._steps == self._settings.local_steps:
            self.sync()
        return is_due

    def sync(self) -> None:
        """Take the outer step now, if any local step was taken. Then all ranks have one model."""
        if not any(self._group.gather_json(self._weight)):
            self._steps = 0
            return
        module, weight = self._module, self._weight
        reached = {name: module.read(name) for name in self._start}
        self._start, self._velocity = self._outer_step(self._start, reached, self._velocity, weight)
        buffers = {name: module.read(name) for name in self._buffers}
        buffers = self._group.average_gradients(buffers, weight=weight)
        for name, x in (self._start | buffers).items():
            module.write(name, np.asarray(x))
        self._steps, self._weight = 0, 0.0


def adopt_leader(module: ModuleView, names: Sequence[str], group: Group) -> None:
    """Broadcast rank 0's weights into the module, a tensor at a time."""
    if group.size > 1:
        group.agree({f"the tensor {name}": list(module.tensors[name].shape) for name in names})
        for name in sorted(names):
            module.write(name, group.broadcast(module.read(name)))
