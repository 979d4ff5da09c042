"""Which examples a step takes. That depends on the seed and the position, never on the fleet."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from mlxcluster.arrays import Host
from mlxcluster.arrays.random import Stream
from mlxcluster.collectives import Group

T = TypeVar("T")


class Draw(NamedTuple):
    position: int  # In the endless sequence of shuffled epochs.
    example: int


def draws(seed: int, examples: int, start: int, count: int) -> list[Draw]:
    return [
        Draw(position, int(_order(seed, examples, position // examples)[position % examples]))
        for position in range(start, start + count)
    ]


def in_turn(group: Group, examples: int, work: Callable[[range], list[T]]) -> list[T]:
    """Each rank works on its examples of a round robin. All get every result, in order."""
    by_rank = group.gather_json(work(range(group.rank, examples, group.size)))
    return [by_rank[i % group.size][i // group.size] for i in range(examples)]


@functools.lru_cache(maxsize=2)
def _order(seed: int, examples: int, epoch: int) -> Host:
    return Stream(seed, "order", epoch).permutation(examples)
