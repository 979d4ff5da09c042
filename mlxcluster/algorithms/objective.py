"""The interfaces between an algorithm and what it trains: objective, feed and update."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol, TypeVar

from mlxcluster.arrays import Array, Params
from mlxcluster.collectives import Group

Batch_contra = TypeVar("Batch_contra", contravariant=True)


class Sums(NamedTuple):
    """One rank's partial sums. They are divided by the total weight after the reduction."""

    grads: Params
    scalars: dict[str, float]  # "loss", and anything else that shares its denominator.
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
    total: dict[str, Any] = {}
    for term in terms:
        total |= {name: total[name] + x if name in total else x for name, x in term.items()}
    return total


class Objective(Protocol[Batch_contra]):
    def gradient_sums(self, params: Params, batch: Batch_contra) -> Sums: ...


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
