"""Which examples a step takes. That depends on the seed and the position, never on the fleet."""

import functools
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from mlxcluster.arrays import Host
from mlxcluster.arrays.random import Stream

T = TypeVar("T")


class Draw(NamedTuple):
    position: int  # In the endless sequence of shuffled epochs.
    example: int


def draws(seed: int, examples: int, start: int, count: int) -> list[Draw]:
    return [
        Draw(position, int(_order(seed, examples, position // examples)[position % examples]))
        for position in range(start, start + count)
    ]


def round_robin(items: Sequence[T], rank: int, size: int) -> Sequence[T]:
    return items[rank::size]


def reassemble(by_rank: Sequence[Sequence[T]]) -> list[T]:
    """The inverse of `round_robin`."""
    return [by_rank[i % len(by_rank)][i // len(by_rank)] for i in range(sum(map(len, by_rank)))]


@functools.lru_cache(maxsize=2)
def _order(seed: int, examples: int, epoch: int) -> Host:
    return Stream(seed, "order", epoch).permutation(examples)
