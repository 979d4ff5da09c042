"""The interfaces between an algorithm and what it trains: objective, feed and update."""

import functools
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol, TypeVar, cast, runtime_checkable

from mlxcluster.arrays import Array, Params
from mlxcluster.arrays.flat import Flat
from mlxcluster.collectives import Group

Batch_contra = TypeVar("Batch_contra", contravariant=True)
T = TypeVar("T")


class Sums(NamedTuple):
    """One rank's partial sums. They are divided by the total weight after the reduction."""

    grads: Params
    # "loss", and anything else that shares its denominator. Arrays only within `while_launched`.
    scalars: dict[str, Any]
    weight: float
    shifts: Mapping[str, Array] = MappingProxyType({})  # Weighted changes of the buffers.
    example_s: float = 0.0  # The seconds that an example took, where that is known.

    def plus(self, other: "Sums") -> "Sums":
        return Sums(
            added(self.grads, other.grads),
            added(self.scalars, other.scalars),
            self.weight + other.weight,
            added(self.shifts, other.shifts),
        )


NO_SUMS = Sums({}, {}, 0.0)


def added(*terms: Mapping[str, Any]) -> dict[str, Any]:
    """The sum by name. A name that a term lacks counts as 0 there."""
    if (given := [term for term in terms if term]) and all(type(x) is Flat for x in given):
        return functools.reduce(lambda x, y: x.map(operator.add, y), cast(list[Any], given))
    total: dict[str, Any] = {}
    for term in terms:
        total |= {name: total[name] + x if name in total else x for name, x in term.items()}
    return total


class Objective(Protocol[Batch_contra]):
    def gradient_sums(self, params: Params, batch: Batch_contra) -> Sums: ...


@runtime_checkable
class Launching(Protocol):
    """An objective that launches its backward pass asynchronously. The user of the sums syncs."""

    def while_launched(self, params: Params, batch: Any, use: Callable[[Sums], T]) -> T:
        """`use(sums)`. If memory runs out, even inside `use`, both are retried in smaller parts."""


class Feed(Protocol):
    """An algorithm's source of batches and learning rates."""

    def lr(self, step: int) -> float: ...

    def batch(self, step: int, examples: range, weights: Params, group: Group | None = None) -> Any:
        """Some of a step's examples, counted from 0, as a batch for the objective.

        With a group, all its ranks ask for the same ones, and each gets its part.
        """

    def progress(self, step: int, metrics: Mapping[str, float]) -> None:
        """Report this rank's metrics of a step, ahead of the next synchronization."""


@dataclass(frozen=True)
class Update:
    """A step's means of `Sums.scalars`, and `grad_norm`. If it was skipped, nothing changed."""

    metrics: dict[str, float] = field(default_factory=dict)
    skipped: str | None = None
    layer_norms: dict[str, float] = field(default_factory=dict)
    example_seconds: list[float] = field(default_factory=list)  # By rank.
