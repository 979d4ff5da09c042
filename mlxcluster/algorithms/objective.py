"""What an algorithm asks of the thing it trains, and what it reports back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol, TypeVar

from mlxcluster.arrays import Array, Params
from mlxcluster.collectives import Group

Batch_contra = TypeVar("Batch_contra", contravariant=True)


class Sums(NamedTuple):
    """One rank's part of a mean that is only taken once all ranks have added theirs."""

    grads: Params
    scalars: dict[str, float]  # "loss", and anything else that shares its denominator.
    weight: float
    shifts: Mapping[str, Array] = MappingProxyType({})  # Of the buffers, likewise.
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
    """By name. One that a term lacks counts as 0 there."""
    total: dict[str, Any] = {}
    for term in terms:
        total |= {name: total[name] + x if name in total else x for name, x in term.items()}
    return total


class Objective(Protocol[Batch_contra]):
    def gradient_sums(self, params: Params, batch: Batch_contra) -> Sums: ...


class Feed(Protocol):
    """What the loop gives an algorithm to work on."""

    def lr(self, step: int) -> float: ...

    def batch(self, step: int, examples: range, weights: Params, group: Group | None = None) -> Any:
        """Some of a step's examples, counted from 0, as a batch for the objective.

        With a group, all its ranks ask for the same ones, and each gets its part.
        """

    def progress(self, step: int, metrics: Mapping[str, float]) -> None:
        """What this rank knows of a step, long before the ranks next meet."""


@dataclass(frozen=True)
class Update:
    """The means of `Sums.scalars`, and `grad_norm`. With a reason to skip, nothing changed."""

    metrics: dict[str, float] = field(default_factory=dict)
    skipped: str | None = None
    layer_norms: dict[str, float] = field(default_factory=dict)
    example_seconds: list[float] = field(default_factory=list)  # By rank.
