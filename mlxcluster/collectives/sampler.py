"""Sharding a data set across ranks, for a program's own loop."""

from collections.abc import Iterator

import numpy as np

from mlxcluster.collectives.group import Group
from mlxcluster.errors import Misuse


class Batch(list[int]):
    """Indices. `weight` is their number, or 0 if they only stand in for an empty share."""

    weight: int


class Sampler:
    """Yields this rank's indices of each batch. Every example is used once an epoch.

    `batch_size` counts all ranks together, so any fleet sees the batches of one process. Pass
    `weight=batch.weight` to `average_gradients`. Where a batch leaves a rank nothing, it gets a
    stand-in example with no weight, so that it still takes part in the step.
    """

    def __init__(
        self, group: Group, length: int, *, batch_size: int, shuffle: bool = True, seed: int = 0
    ) -> None:
        if batch_size < 1 or length < 0:
            raise Misuse(f"Cannot cut {length} examples into batches of {batch_size}.")
        self._group, self._length, self._batch_size = group, length, batch_size
        self._seed = seed if shuffle else None
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """Each pass is the next epoch by itself. This is for resuming."""
        self._epoch = epoch

    def __len__(self) -> int:
        return len(range(0, self._length, self._batch_size))

    def __iter__(self) -> Iterator[Batch]:
        group, order = self._group, np.arange(self._length)
        if self._seed is not None:  # RandomState, whose stream is the same in every NumPy.
            np.random.RandomState([self._seed, self._epoch]).shuffle(order)
        self._epoch += 1
        for start in range(0, self._length, self._batch_size):
            batch = order[start : start + self._batch_size]
            mine = np.array_split(batch, group.size)[group.rank].tolist()
            share = Batch(mine or [int(batch[0])])
            share.weight = len(mine)
            yield share
