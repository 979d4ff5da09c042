"""Declaring a model: each layer names its tensors and how they start, and is a plain function.

Weights start uniform, with the variance that their papers give a normal distribution, since
uniform numbers are the same to the last bit on every machine.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from mlxcluster.arrays import Array, Backend, Host, Params
from mlxcluster.arrays.random import Stream
from mlxcluster.models.segments import (
    Context,
    Cost,
    Mixture,
    Output,
    Role,
    Segment,
    SegmentedModel,
    Tensor,
)

BATCH_NORM_EPS, BATCH_NORM_MOMENTUM = 1e-5, 0.1


@dataclass(frozen=True)
class Scope:
    """One run of a segment: what its layers read, and what they add to its output."""

    xp: Backend
    batch: Any
    training: bool
    tensors: Params
    sums: Params = field(default_factory=dict)
    buffers: Params = field(default_factory=dict)

    @classmethod
    def of(cls, context: Context, tensors: Params) -> "Scope":
        return cls(context.xp, context.batch, context.training, tensors)


Layer: TypeAlias = Callable[[Scope, Array], Array]


def chain(*layers: Layer) -> Layer:
    def forward(scope: Scope, x: Array) -> Array:
        for layer in layers:
            x = layer(scope, x)
        return x

    return forward


def residual(branch: Layer, shortcut: Layer | None = None) -> Layer:
    return lambda scope, x: (shortcut(scope, x) if shortcut else x) + branch(scope, x)


def relu(scope: Scope, x: Array) -> Array:
    return scope.xp.relu(x)


class Blueprint:
    """A segment takes the tensors, and the costs, of the layers declared since the last one."""

    def __init__(self, positions: int) -> None:
        self.positions = positions  # Tokens or pixels of one example, where the model now is.
        self.tensors: dict[str, Tensor] = {}
        self.segments: list[Segment | Mixture] = []
        self._starts: dict[str, tuple[float, float]] = {}
        self._pending: list[str] = []
        self._cost = Cost()

    def tensor(
        self,
        name: str,
        shape: Sequence[int],
        *,
        mean: float = 0.0,
        std: float = 0.0,
        role: Role = "trainable",
    ) -> str:
        """Declaring a name again ties it."""
        self.tensors.setdefault(name, Tensor(tuple(shape), role))
        self._starts.setdefault(name, (mean, std))
        self._pending.append(name)
        return name

    def spend(self, flops: float, features: int) -> None:
        """Count a layer's work and its output, both for one position."""
        output = features * self.positions
        before = self._cost
        self._cost = Cost(
            before.flops + flops * self.positions, before.activations + 2 * output, output
        )

    def take(self) -> tuple[tuple[str, ...], Cost]:
        taken = tuple(self._pending), self._cost
        self._pending, self._cost = [], Cost()
        return taken

    def segment(self, name: str, *layers: Layer) -> None:
        body = chain(*layers)

        def forward(context: Context, tensors: Params, x: Array | None) -> Output:
            scope = Scope.of(context, tensors)
            return Output(body(scope, x), scope.sums, scope.buffers)

        names, cost = self.take()
        self.segments.append(Segment(name, names, forward, cost))

    def model(self, seed: int, weight: Callable[[Any], float]) -> SegmentedModel:
        def initial(name: str) -> Host:
            (mean, std), shape = self._starts[name], self.tensors[name].shape
            if not std:
                return np.full(shape, mean, np.float32)
            unit = Stream(seed, "weights", name).uniform(*shape)
            return (mean + (2 * unit - 1) * (std * math.sqrt(3))).astype(np.float32)

        return SegmentedModel(self.tensors, self.segments, initial, weight)

    def linear(
        self,
        path: str,
        inputs: int,
        outputs: int,
        std: float,
        *,
        bias: bool = True,
        transposed: bool = False,
    ) -> Layer:
        """A `transposed` weight is (inputs, outputs), as GPT-2 keeps it."""
        shape = (inputs, outputs) if transposed else (outputs, inputs)
        weight = self.tensor(f"{path}.weight", shape, std=std)
        offset = self.tensor(f"{path}.bias", [outputs]) if bias else None
        self.spend(2 * inputs * outputs, outputs)

        def forward(scope: Scope, x: Array) -> Array:
            w = scope.tensors[weight]
            y = scope.xp.astype(x, scope.xp.dtype(w)) @ (w if transposed else w.T)
            return y + scope.tensors[offset] if offset else y

        return forward

    def conv(
        self,
        path: str,
        inputs: int,
        outputs: int,
        size: int,
        *,
        stride: int = 1,
        padding: int | None = None,
        bias: bool = False,
    ) -> Layer:
        """He's start (2015). By default it is padded to keep the image's size."""
        fan_in, border = inputs * size * size, size // 2 if padding is None else padding
        shape = outputs, inputs, size, size
        weight = self.tensor(f"{path}.weight", shape, std=math.sqrt(2 / fan_in))
        offset = self.tensor(f"{path}.bias", [outputs]) if bias else None
        self.spend(2 * fan_in * outputs, outputs)

        def forward(scope: Scope, x: Array) -> Array:
            xp, w = scope.xp, scope.tensors[weight]
            y = xp.conv2d(xp.astype(x, xp.dtype(w)), w, stride, border)
            return y + scope.tensors[offset] if offset else y

        return forward

    def max_pool(self, size: int, stride: int, padding: int = 0) -> Layer:
        self.positions //= stride * stride
        self._cost = self._cost._replace(output=self._cost.output // (stride * stride))
        return lambda scope, x: scope.xp.max_pool(x, size, stride, padding)

    def layer_norm(self, path: str, width: int, eps: float) -> Layer:
        weight = self.tensor(f"{path}.weight", [width], mean=1)
        bias = self.tensor(f"{path}.bias", [width])
        self.spend(8 * width, width)
        return lambda s, x: s.xp.layer_norm(x, s.tensors[weight], s.tensors[bias], eps)

    def rms_norm(self, path: str, width: int, eps: float) -> Layer:
        weight = self.tensor(f"{path}.weight", [width], mean=1)
        self.spend(4 * width, width)
        return lambda scope, x: scope.xp.rms_norm(x, scope.tensors[weight], eps)

    def batch_norm(self, path: str, channels: int, scale: float = 1.0) -> Layer:
        """As torch's: `mlx.nn.BatchNorm` would keep the biased variance."""
        weight = self.tensor(f"{path}.weight", [channels], mean=scale)
        bias = self.tensor(f"{path}.bias", [channels])
        mean = self.tensor(f"{path}.running_mean", [channels], role="buffer")
        variance = self.tensor(f"{path}.running_var", [channels], mean=1, role="buffer")
        self.spend(8 * channels, channels)

        def forward(scope: Scope, x: Array) -> Array:
            xp, t = scope.xp, scope.tensors
            if not scope.training:
                factor = t[weight] / xp.sqrt(t[variance] + BATCH_NORM_EPS)
                return xp.astype(x * factor + (t[bias] - t[mean] * factor), xp.dtype(x))
            y, *statistics = xp.batch_norm(x, t[weight], t[bias], BATCH_NORM_EPS)
            for name, now in zip((mean, variance), statistics, strict=True):
                scope.buffers[name] = t[name] + BATCH_NORM_MOMENTUM * (now - t[name])
            return y

        return forward
