"""SGD and AdamW as pure functions of a state. Both follow torch's definitions.

`mlx.optimizers.AdamW` skips bias correction by default and keeps moments in the parameters'
dtype, so a fleet that used each framework's own optimizer would not stay in step.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from mlxcluster.arrays import Array, Arrays, Host, Params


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

    def apply(self, state: State, grads: Params, lr: float, scale: float = 1.0) -> State:
        """One update with the gradient `grads * scale`. Scaling here saves a pass over memory."""


@dataclass(frozen=True)
class SGD:
    xp: Arrays
    momentum: float = 0.0
    weight_decay: float = 0.0

    def init(self, params: Params) -> State:
        return State(params, {"velocity": _zeros(self.xp, params)} if self.momentum else {})

    def apply(self, state: State, grads: Params, lr: float, scale: float = 1.0) -> State:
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

    def apply(self, state: State, grads: Params, lr: float, scale: float = 1.0) -> State:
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


def squared_norms(xp: Arrays, arrays: list[Array]) -> Host:
    """Each array's squared norm, in float64."""
    flats = [x.reshape(-1) for x in arrays]
    squares = xp.concat([(x @ x).reshape(1) for x in flats]) if flats else xp.zeros([0])
    return xp.to_host(squares).astype("float64")


def global_norm(xp: Arrays, arrays: Params) -> float:
    """The Euclidean norm of all the arrays taken as one vector."""
    return math.sqrt(squared_norms(xp, list(arrays.values())).sum())


def clip_scale(norm: float, max_norm: float) -> float:
    """The factor that brings a gradient of this norm within `max_norm` (0 for no limit)."""
    return min(1.0, max_norm / (norm + 1e-6)) if max_norm else 1.0


def _zeros(xp: Arrays, params: Params) -> Params:
    return {name: xp.zeros(p.shape) for name, p in params.items()}
