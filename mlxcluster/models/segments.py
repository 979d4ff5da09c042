"""A model as a chain of segments: all that an algorithm needs to know in order to split it.

A `SegmentedModel` describes. It holds no weights and belongs to no backend, so a run can be planned
before anything is loaded. Tensors come one at a time, and a segment is handed only its own.

A segment is a pure function, and may be run twice on one batch: once forward, and again to pull
a gradient back. So any randomness must come from its `Context`.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, NoReturn, TypeAlias

import numpy as np

from mlxcluster.arrays import Array, Backend, Host, Params

Role: TypeAlias = Literal["trainable", "frozen", "buffer"]
# Gives one whole tensor by name, in torch's layout, and keeps no hold on it.
Fetch: TypeAlias = Callable[[str], Host]

_NOTHING: Mapping[str, Array] = MappingProxyType({})


class Tensor(NamedTuple):
    """Segments get trainable and frozen tensors in the compute dtype, and buffers in float32."""

    shape: tuple[int, ...]
    role: Role = "trainable"

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Context(NamedTuple):
    xp: Backend
    batch: Any  # One micro-batch, never empty. Every segment sees it, on whichever rank.
    training: bool
    seed: int = 0  # For segments that draw from their framework's generator, as dropout does.
    dtype: str = "float32"  # Of the weights, as segments get them.


class Output(NamedTuple):
    x: Array | None  # One floating-point array for the next segment. The last gives None.
    # float32 scalars, each a sum over the batch. They add up over the segments and are divided by
    # `SegmentedModel.weight`. Only "loss" is differentiated.
    sums: Mapping[str, Array] = _NOTHING
    # While training, what this batch alone would make of the segment's buffers.
    buffers: Mapping[str, Array] = _NOTHING


class Cost(NamedTuple):
    """Rough figures for one example, by which layers are placed and memory is foretold."""

    flops: float = 0.0  # Of the forward pass.
    activations: int = 0  # Elements that the backward pass holds.
    output: int = 0  # Elements of `Output.x`.


_FREE = Cost()


@dataclass(frozen=True)
class Segment:
    """`forward(context, tensors, x)`. The first segment gets None for `x`, and reads the batch."""

    name: str
    tensors: tuple[str, ...]  # A name that two segments list is tied.
    forward: Callable[[Context, Params, Array | None], Output]
    cost: Cost = _FREE


class Routing(NamedTuple):
    residual: Array  # What the experts' mixture is added to, of any shape with n * d elements.
    tokens_nd: Array
    choices_nk: Array  # Integers: each token's experts.
    gates_nk: Array
    # The balancing loss, as part of "loss". Taken per sequence, it is the same however a batch
    # is divided.
    sums: Mapping[str, Array] = _NOTHING


class Expert(NamedTuple):
    tensors: tuple[str, ...]
    forward: Callable[[Context, Params, Array], Array]  # Rows to rows. It may not read the batch.


@dataclass(frozen=True)
class Mixture:
    """A segment whose experts may live on other ranks than its router."""

    name: str
    router: tuple[str, ...]  # The tensors that `route` takes.
    route: Callable[[Context, Params, Array], Routing]
    experts: Sequence[Expert]
    cost: Cost = _FREE
    top_k: int = 2

    @property
    def tensors(self) -> tuple[str, ...]:
        return (*self.router, *(name for expert in self.experts for name in expert.tensors))

    def forward(self, context: Context, tensors: Params, x: Array | None) -> Output:
        xp, routing = context.xp, self.route(context, tensors, x)
        dispatch = Dispatch.of(xp.to_host(routing.choices_nk), len(self.experts))
        rows = dispatch.split(dispatch.rows(xp, routing.tokens_nd))
        answers = [
            expert.forward(context, tensors, mine)
            for expert, mine in zip(self.experts, rows, strict=True)
            if mine.shape[0]
        ]
        mixed = dispatch.mix(xp, routing.residual, routing.gates_nk, xp.concat(answers))
        return Output(mixed, routing.sums)


class Dispatch(NamedTuple):
    """Each pair of a token and a chosen expert as one row, sorted by expert. None is dropped."""

    order: Host
    counts: list[int]  # Rows of each expert.
    top_k: int

    @classmethod
    def of(cls, choices_nk: Host, experts: int) -> "Dispatch":
        choices = choices_nk.reshape(-1).astype(np.int64)
        counts = np.bincount(choices, minlength=experts).tolist()
        return cls(np.argsort(choices, kind="stable").astype(np.int32), counts, choices_nk.shape[1])

    def rows(self, xp: Backend, tokens_nd: Array) -> Array:
        return xp.take(tokens_nd, xp.asarray(self.order // self.top_k))

    def split(self, rows: Array) -> list[Array]:
        ends = np.cumsum(self.counts).tolist()
        return [rows[end - count : end] for count, end in zip(self.counts, ends, strict=True)]

    def mix(self, xp: Backend, residual: Array, gates_nk: Array, answers: Array) -> Array:
        n, k = gates_nk.shape
        answers_nkd = xp.take(answers, xp.asarray(np.argsort(self.order).astype(np.int32)))
        mixed_nd = xp.sum(answers_nkd.reshape(n, k, -1) * gates_nk.reshape(n, k, 1), 1)
        return residual + xp.astype(mixed_nd, xp.dtype(residual)).reshape(residual.shape)


@dataclass(frozen=True)
class SegmentedModel:
    tensors: Mapping[str, Tensor]
    segments: Sequence[Segment | Mixture]
    initial: Fetch  # From a seed or a file: the same on every rank, in any order.
    weight: Callable[[Any], float]  # What a batch's sums are divided by: examples, or tokens.
    # Sets what `initial` gives, for a model that each rank drew for itself, as a user's module is.
    overwrite: Callable[[str, Host], None] | None = None

    def names(self, *roles: Role) -> list[str]:
        return [name for name, tensor in self.tensors.items() if tensor.role in roles]


def outline(sizes: Sequence[int]) -> SegmentedModel:
    """A model with so many trainable weights in each segment, to forecast with. It cannot run."""
    tensors = {str(i): Tensor((size,)) for i, size in enumerate(sizes)}
    return SegmentedModel(tensors, [Segment(n, (n,), never) for n in tensors], never, never)


def never(*_: object) -> NoReturn:
    raise AssertionError("an outline has only sizes")


def run(
    segments: Sequence[Segment | Mixture], context: Context, tensors: Params, x: Array | None
) -> Output:
    sums: Params = {}
    buffers: Params = {}
    for segment in segments:
        output = segment.forward(context, {name: tensors[name] for name in segment.tensors}, x)
        x = output.x
        sums |= {name: value + sums.get(name, 0) for name, value in output.sums.items()}
        buffers |= output.buffers
    return Output(x, sums, buffers)
