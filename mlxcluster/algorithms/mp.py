"""Model parallelism: each rank runs a stage of consecutive layers, and passes activations on.

Only activations and their gradients are sent, and a rank holds only its own layers, which are
assigned by its memory and speed. One micro-batch is in flight at a time, so ranks take turns: this
makes a model fit, and `pipeline` makes it fast.

A tied tensor is updated by the first rank that uses it. The others send their gradients there and
get the new weights back, so it stays one tensor.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

from mlxcluster.algorithms.algorithm import Algorithm, Setup, Share
from mlxcluster.algorithms.forecast import stages
from mlxcluster.algorithms.objective import NO_SUMS, Sums, Update, added
from mlxcluster.algorithms.placement import TensorPlacement
from mlxcluster.algorithms.segment_runner import names_in
from mlxcluster.arrays import Array, Params
from mlxcluster.collectives import Group
from mlxcluster.models.segments import Context
from mlxcluster.optim import State

Move = tuple[Literal["forward", "backward"], int]


class ModelParallel(Algorithm):
    def __init__(self, setup: Setup, group: Group) -> None:
        super().__init__(setup, group)
        model, nodes = self.runner.model, setup.layout.nodes
        self.stages = stages(model, setup.settings, setup.examples, setup.dtype, nodes)
        self._chain = self.stages[group.rank]
        self._is_last = group.rank == group.size - 1
        used = [set(names_in(chain)) for chain in self.stages]
        self._users = {
            name: [rank for rank, names in enumerate(used) if name in names] or [0]
            for name in setup.names("trainable")
        }
        self.runner.frozen.clear()  # An earlier group may have given this rank other layers.

    def placement(self, name: str) -> TensorPlacement:
        return self._users[name][0]

    def mine(self) -> range:
        return range(self.setup.examples)

    def schedule(self, micro_batches: int) -> Iterator[Move]:
        for i in range(micro_batches):
            yield "forward", i
            yield "backward", i

    def step(self, state: State, share: Share, lr: float) -> tuple[State, Update]:
        runner, weights, sums = self.runner, self.weights(state), NO_SUMS
        contexts: list[Context] = list(filter(None, share.batches))
        inputs: dict[int, Array | None] = {}
        for direction, i in self.schedule(len(contexts)):
            if direction == "forward":
                inputs[i] = self._receive(-1)
                if not self._is_last:  # The last stage's backward pass computes its forward too.
                    self._send(runner.forward(self._chain, weights, contexts[i], inputs[i])[0], +1)
            else:
                dy = self._receive(+1)
                found, dx = runner.backward(self._chain, weights, contexts[i], inputs.pop(i), dy)
                self._send(dx, -1)
                sums = sums.plus(found)
                self.xp.eval(sums.grads)
        sums = sums._replace(weight=self._weight(contexts))
        state, update = self.update(state, self._join_tied(state, sums.grads), sums, lr)
        return self.publish(state), update

    def publish(self, state: State) -> State:
        group, copies = self.group, {}
        for name, (owner, *others) in self._users.items():
            if others and group.rank == owner:
                group.multicast(self.runner.narrow(state.params[name]), others, tag="tied")
            elif group.rank in others:
                copies[name] = group.recv(owner, tag="tied")
        return replace(state, copies=copies)

    def score(self, state: State, contexts: Sequence[Context | None]) -> Sums:
        sums, present = NO_SUMS, list(filter(None, contexts))
        for context in present:
            x, weights = self._receive(-1), self.weights(state)
            y, scalars = self.runner.forward(self._chain, weights, context, x)
            self._send(y, +1)
            sums = sums.plus(Sums({}, scalars, 0.0))
        self.group.barrier()  # Backpressure, or activations would pile up at a slow rank.
        return sums._replace(weight=self._weight(present))

    def _join_tied(self, state: State, mine: Params) -> Params:
        group, grads = self.group, self.filled(mine, list(state.params))
        for name, (owner, *others) in self._users.items():
            if group.rank in others:
                group.send({name: mine[name]}, owner, tag="tied gradient")
            for other in others if group.rank == owner else ():
                grads = added(grads, group.recv(other, tag="tied gradient"))
        return grads

    def _weight(self, contexts: Sequence[Context]) -> float:
        """Every rank sees every batch, so only one counts them."""
        return sum(map(self.runner.weight, contexts)) if self._is_last else 0.0

    def _send(self, x: Array | None, way: int) -> None:
        if 0 <= (rank := self.group.rank + way) < self.group.size:
            self.group.send([] if x is None else [x], rank, tag="activations")

    def _receive(self, way: int) -> Array | None:
        if 0 <= (rank := self.group.rank + way) < self.group.size:
            return next(iter(self.group.recv(rank, tag="activations")), None)
        return None
