"""Pipelines of a language model, whose stages both sample and learn. So no weights travel.

Each ring of ranks holds one copy of the model (`rings.py`), and finds the gradient of its share of
the step by itself (`lm/passes.py`). What is left for this file is where the trained tensors live.

An adapter is small, so every rank keeps all of it with its moments, and applies the whole update.
A lost stage then takes nothing with it but frozen weights, which another rank reads again. That
costs sending the adapter's gradient once a step. When all weights train, each lives on its stage
alone, and a loss goes back to the last checkpoint.
"""

import time
from collections.abc import Sequence

from mlxcluster.algorithms.algorithm import Algorithm, Setup, Share
from mlxcluster.algorithms.layout import RingLayout
from mlxcluster.algorithms.objective import NO_SUMS, Update, added
from mlxcluster.algorithms.placement import TensorPlacement
from mlxcluster.algorithms.shares import Shares
from mlxcluster.arrays import Params
from mlxcluster.collectives import Group
from mlxcluster.optim import State


class Stages(Algorithm):
    def __init__(self, setup: Setup, group: Group) -> None:
        super().__init__(setup, group)
        assert isinstance(setup.layout, RingLayout)
        self._layout, self._owners = setup.layout, setup.owners
        self.replicated = not self._owners
        self.shares, self.micro_batches = Shares(setup.examples, len(self._layout.rings)), 1

    def placement(self, name: str) -> TensorPlacement:
        return self._owners.get(name, "replicated")

    def mine(self) -> range:
        """Only a ring's first rank has data."""
        copy = self._layout.copy_of(self.group.rank)
        return range(0) if copy is None else self.shares.of(copy)

    def step(self, state: State, share: Share, lr: float) -> tuple[State, Update]:
        began, mine = time.perf_counter(), NO_SUMS
        if self._layout.ring_of(self.group.rank):
            mine = self.setup.objective.gradient_sums(self.weights(state), share.batches[0] or [])
        if share.examples:
            mine = mine._replace(example_s=(time.perf_counter() - began) / share.examples)
        return self.update(state, self._exchange(mine.grads), mine, lr)

    def rebalance(self, example_seconds: Sequence[float]) -> None:
        if example_seconds:
            super().rebalance([example_seconds[ring[0]] for ring in self._layout.rings])

    def _exchange(self, mine: Params) -> Params:
        group, everywhere = self.group, self.replicated_parameters()
        owned = {name: x for name, x in mine.items() if name in self._owners}
        if len(self._layout.rings) > 1:
            return group.all_reduce(self.filled(mine, everywhere))
        # A tensor has a gradient on one rank, so gathering sends half of what reducing would.
        shared = {name: x for name, x in mine.items() if name not in owned}
        group.barrier()
        group.multicast(shared, [r for r in range(group.size) if r != group.rank], tag="gradient")
        parts = [
            shared if rank == group.rank else group.recv(rank, tag="gradient")
            for rank in range(group.size)
        ]
        return owned | self.filled(added(*parts), everywhere)
