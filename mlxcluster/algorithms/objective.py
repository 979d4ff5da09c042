"""What an algorithm asks of the thing it trains, and what it reports back."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeVar

from mlxcluster.arrays import Params

Batch_contra = TypeVar("Batch_contra", contravariant=True)


class Sums(NamedTuple):
    """One rank's part of a mean that is only taken once all ranks have added theirs."""

    grads: Params
    scalars: dict[str, float]  # "loss", and anything else that shares its denominator.
    weight: float


class Objective(Protocol[Batch_contra]):
    def gradient_sums(self, params: Params, batch: Batch_contra) -> Sums:
        """An empty batch gives zeros, under the same names."""


@dataclass(frozen=True)
class Update:
    """The means of `Sums.scalars`, and `grad_norm`. With a reason to skip, nothing changed."""

    metrics: dict[str, float] = field(default_factory=dict)
    skipped: str | None = None
