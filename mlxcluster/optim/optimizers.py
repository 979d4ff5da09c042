"""SGD and AdamW as pure functions of a state. Both follow torch's definitions.

`mlx.optimizers.AdamW` skips bias correction by default and keeps moments in the parameters'
dtype, so a fleet that used each framework's own optimizer would not stay in step.
"""

import math
from dataclasses import dataclass
from typing import Protocol

from mlxcluster.arrays import Arrays, Params


@dataclass(frozen=True)
class State:
    """Trainable weights with their optimizer's memory, all float32. Never changed in place."""

    params: Params
    moments: dict[str, Params]
    updates: int = 0


class Optimizer(Protocol):
    def init(self, params: Params) -> State: ...
    def apply(self, state: State, grads: Params, lr: float) -> State: ...


@dataclass(frozen=True)
class SGD:
    xp: Arrays
    momentum: float = 0.0
    weight_decay: float = 0.0

    def init(self, params: Params) -> State:
        return State(params, {"velocity": _zeros(self.xp, params)} if self.momentum else {})

    def apply(self, state: State, grads: Params, lr: float) -> State:
        steps = {name: grads[name] + self.weight_decay * p for name, p in state.params.items()}
        if self.momentum:
            velocity = state.moments["velocity"]
            steps = {name: self.momentum * velocity[name] + g for name, g in steps.items()}
        params = {name: p - lr * steps[name] for name, p in state.params.items()}
        return State(params, {"velocity": steps} if self.momentum else {}, state.updates + 1)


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

    def apply(self, state: State, grads: Params, lr: float) -> State:
        t = state.updates + 1
        params, mean, square = {}, {}, {}
        for name, p in state.params.items():
            g = grads[name]
            mean[name] = self.beta1 * state.moments["mean"][name] + (1 - self.beta1) * g
            square[name] = self.beta2 * state.moments["square"][name] + (1 - self.beta2) * g * g
            spread = self.xp.sqrt(square[name] / (1 - self.beta2**t)) + self.eps
            step = mean[name] / spread * (lr / (1 - self.beta1**t))
            params[name] = p * (1 - lr * self.weight_decay) - step
        return State(params, {"mean": mean, "square": square}, t)


def global_norm(xp: Arrays, arrays: Params) -> float:
    """The Euclidean norm of all the arrays taken as one vector."""
    squares = xp.concat([xp.sum(x * x).reshape(1) for x in arrays.values()])
    return math.sqrt(xp.to_host(squares).sum(dtype="float64"))


def clip_scale(norm: float, max_norm: float) -> float:
    """The factor that brings a gradient of this norm within `max_norm` (0 for no limit)."""
    return min(1.0, max_norm / (norm + 1e-6)) if max_norm else 1.0


def _zeros(xp: Arrays, params: Params) -> Params:
    return {name: xp.zeros(p.shape) for name, p in params.items()}
