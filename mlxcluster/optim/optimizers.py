"""SGD and AdamW as pure functions of a state. Both follow torch's definitions.

`mlx.optimizers.AdamW` skips bias correction by default and keeps moments in the parameters'
dtype, so a fleet that used each framework's own optimizer would not stay in step.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Protocol

from mlxcluster.arrays import Array, Arrays, Host, Params


@dataclass(frozen=True)
class State:
    """The weights that a rank updates, with their optimizer's memory. Never changed in place."""

    params: Params  # float32, as are the moments and the buffers.
    moments: dict[str, Params]
    updates: int = 0
    buffers: Params = field(default_factory=dict)  # Such as batch norm's statistics.
    # Whole weights in the compute dtype, which this rank uses but other ranks update.
    copies: Params = field(default_factory=dict)


class Optimizer(Protocol):
    def init(self, params: Params) -> State: ...

    def apply(self, state: State, grads: Params, lr: float, scale: float = 1.0) -> State:
        """The gradient is `grads` times `scale`, which is cheaper to apply in here."""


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
        """Bound by memory, so the constants are folded, and fresh arrays are written over."""
        t = state.updates + 1
        unbias = math.sqrt(1 - self.beta2**t)
        params, means, squares = {}, {}, {}
        for name, p in state.params.items():
            mean = grads[name] * (scale * (1 - self.beta1))
            square = mean * mean
            square *= (1 - self.beta2) / (1 - self.beta1) ** 2
            square += self.beta2 * state.moments["square"][name]
            mean += self.beta1 * state.moments["mean"][name]
            spread = self.xp.sqrt(square)
            spread += self.eps * unbias
            moved = mean / spread
            moved *= -lr * unbias / (1 - self.beta1**t)
            moved += p * (1 - lr * self.weight_decay) if self.weight_decay else p
            params[name], means[name], squares[name] = moved, mean, square
        return replace(state, params=params, moments={"mean": means, "square": squares}, updates=t)


def squared_norms(xp: Arrays, arrays: list[Array]) -> Host:
    """Of each array, in float64."""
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
