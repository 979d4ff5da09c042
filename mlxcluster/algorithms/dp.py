"""Data parallelism: every rank holds the whole model and applies the same update.

Sends 2(n-1)/n of the gradient's bytes per rank and update. Ranks exchange sums rather than
means, so batches of any size, or none, weigh what they should. Clipping and skipping are
decided from all-reduced numbers, so the ranks cannot decide differently.
"""

import math
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from mlxcluster.algorithms.objective import Objective, Update
from mlxcluster.arrays import Arrays
from mlxcluster.collectives import Group
from mlxcluster.optim import Optimizer, State, clip_scale, global_norm

Batch = TypeVar("Batch")


@dataclass(frozen=True)
class DataParallel(Generic[Batch]):
    objective: Objective[Batch]
    optimizer: Optimizer
    group: Group
    xp: Arrays
    max_grad_norm: float = 0.0

    def step(self, state: State, batch: Batch, lr: float) -> tuple[State, Update]:
        mine = self.objective.gradient_sums(state.params, batch)
        sums = mine._replace(weight=float(mine.weight))
        grads, scalars, weight = self.group.all_reduce(sums) if self.group.size > 1 else sums
        if weight == 0:
            nothing = dict.fromkeys([*scalars, "grad_norm"], 0.0)
            return state, Update(nothing, skipped="it has no token to train on")

        norm = float(self.group.all_reduce(global_norm(self.xp, grads) / weight, op="max"))
        metrics = {name: total / weight for name, total in scalars.items()} | {"grad_norm": norm}
        if not math.isfinite(norm):
            culprits = self._who_overflowed(global_norm(self.xp, mine.grads))
            return state, Update(metrics, skipped=f"the gradient of {culprits} is not finite")

        scale = clip_scale(norm, self.max_grad_norm) / weight
        state = self.optimizer.apply(state, {name: g * scale for name, g in grads.items()}, lr)
        self.xp.eval(state.params, state.moments)
        return state, Update(metrics)

    def _who_overflowed(self, my_norm: float) -> str:
        ranks = np.flatnonzero(self.group.gather_json(not math.isfinite(my_norm))).tolist()
        return " and ".join(map(self.group.name, ranks)) or "all ranks together"
