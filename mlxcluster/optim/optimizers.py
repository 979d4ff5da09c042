"""SGD and AdamW as pure functions of a state. Both follow torch's definitions.

`mlx.optimizers.AdamW` skips bias correction by default and keeps moments in the parameters'
dtype, so a fleet that used each framework's own optimizer would not stay in step.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from mlxcluster.arrays import Array, Arrays, Params, arrays_of
from mlxcluster.arrays.flat import Flat


@dataclass(frozen=True)
class State:
    """The weights that a rank updates, and their optimizer state. Never changed in place."""

    params: Params  # float32, as are the moments and the buffers.
    moments: dict[str, Params]
    updates: int = 0
    buffers: Params = field(default_factory=dict)  # Such as batch norm's statistics.
    # Whole weights in the compute dtype, which this rank uses but other ranks update.
    copies: Params = field(default_factory=dict)


class Optimizer(Protocol):
    def init(self, params: Params) -> State: ...

    def apply(self, state: State, grads: Params, lr: float, scale: float | Array = 1.0) -> State:
        """One update with the gradient `grads * scale`. Scaling here saves a pass over memory."""


@dataclass(frozen=True)
class SGD:
    xp: Arrays
    momentum: float = 0.0
    weight_decay: float = 0.0

    def init(self, params: Params) -> State:
        return State(params, {"velocity": _zeros(self.xp, params)} if self.momentum else {})

    def apply(self, state: State, grads: Params, lr: float, scale: float | Array = 1.0) -> State:
        params, velocity = {}, {}
        for name, p in state.params.items():
            step = grads[name] * scale
            if self.weight_decay:
                step += self.weight_decay * p
            if self.momentum:
                step += self.momentum * state.moments["velocity"][name]
                velocity[name] = step
            params[name] = p - lr * step
        moments = {"velocity": velocity} if self.momentum else {}
        return replace(state, params=params, moments=moments, updates=state.updates + 1)


@dataclass(frozen=True)
class AdamW:
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019)."""

    xp: Arrays
    weight_decay: float = 0.0
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8

    def init(self, params: Params) -> State:
        return State(params, {"mean": _zeros(self.xp, params), "square": _zeros(self.xp, params)})

    def apply(self, state: State, grads: Params, lr: float, scale: float | Array = 1.0) -> State:
        t, params, means, squares = state.updates + 1, {}, {}, {}
        for name, p in state.params.items():
            old = p, state.moments["mean"][name], state.moments["square"][name]
            params[name], means[name], squares[name] = self._step(old, grads[name] * scale, t, lr)
        return replace(state, params=params, moments={"mean": means, "square": squares}, updates=t)

    def _step(self, old: Sequence[Array], grad: Array, t: int, lr: float) -> Sequence[Array]:
        """One tensor's update. It is memory-bound, so it uses a backend's fused kernel if any."""
        constants = {k: getattr(self, k) for k in ("weight_decay", "beta1", "beta2", "eps")}
        fused = getattr(self.xp, "fused_adamw", None)
        if fused and (new := fused(old, grad, t, lr=lr, **constants)):
            return new
        (p, old_mean, old_square), unbias = old, math.sqrt(1 - self.beta2**t)
        square = grad * grad
        square *= 1 - self.beta2
        square += self.beta2 * old_square
        mean = grad
        mean *= 1 - self.beta1
        mean += self.beta1 * old_mean
        spread = self.xp.sqrt(square)
        spread += self.eps * unbias
        moved = mean / spread
        moved *= -lr * unbias / (1 - self.beta1**t)
        moved += p * (1 - lr * self.weight_decay) if self.weight_decay else p
        return moved, mean, square


@dataclass(frozen=True)
class OnFlatBuffers:
    """An optimizer's update of a few buffers, where a kernel for each tensor would cost more."""

    xp: Arrays
    optimizer: Optimizer

    def init(self, params: Params) -> State:
        return self.optimizer.init(params)

    def apply(self, state: State, grads: Params, lr: float, scale: float | Array = 1.0) -> State:
        xp, params = self.xp, Flat.of(self.xp, state.params)
        moments = {kind: Flat.of(xp, x).buffers for kind, x in state.moments.items()}
        old = replace(state, params=params.buffers, moments=moments)
        new = self.optimizer.apply(old, Flat.of(xp, grads).buffers, lr, scale)
        moments = {kind: params.like(x) for kind, x in new.moments.items()}
        return replace(new, params=params.like(new.params), moments=moments)


def squared_norms(
    xp: Arrays, arrays: Params, group_of: Callable[[str], str | None] = str
) -> tuple[list[str | None], Array]:
    """A vector that sums to each group's squared norm, and the group of each of its terms.

    Arrays whose group is None are not wanted, and may be left out.
    """
    runs: Iterable[tuple[list[str | None], Array]]
    if isinstance(arrays, Flat):
        runs = arrays.runs(group_of)
    else:
        runs = (([group_of(name)], x) for name, x in arrays.items())
    groups, terms = [], []
    for of_rows, x in runs:
        if len(of_rows) > 1:
            terms.append(xp.sum(x * x, 1))
        elif of_rows == [None]:
            continue
        else:  # A product makes no array of the squares.
            terms.append((x.reshape(-1) @ x.reshape(-1)).reshape(1))
        groups += of_rows
    return groups, xp.concat(terms or [xp.zeros([0])])


def global_norm(xp: Arrays, arrays: Params) -> float:
    """The Euclidean norm of all the arrays taken as one vector."""
    return math.sqrt(xp.to_host(squared_norms(xp, arrays)[1]).sum(dtype="float64"))


def clip_scale(norm: float | Array, max_norm: float) -> float | Array:
    """The factor that brings a gradient of this norm within `max_norm` (0 for no limit)."""
    if not max_norm:
        return 1.0
    factor = max_norm / (norm + 1e-6)
    return min(1.0, factor) if isinstance(factor, float) else arrays_of(factor).clip(factor, 0, 1)


def _zeros(xp: Arrays, params: Params) -> Params:
    return {name: xp.zeros(p.shape) for name, p in params.items()}
