"""Fully sharded data parallelism: ZeRO's three stages (Rajbhandari et al., 2020).

Every tensor is flattened and cut into a slice for each rank. A rank keeps the float32 weights and
the moments of its slices, and is the only one to update and send them. Stage 0 is `dp`.

    1  Gradients are reduce-scattered, and the new weights gathered. As much traffic as `dp`.
    2  That is done block by block in the backward pass, so no rank holds a whole gradient.
    3  Weights are gathered a block at a time, for both passes. 1.5 times the traffic of `dp`.

Weights travel in the compute dtype and gradients in float32. Stages 2 and 3 keep only each block's
input, and run the block again in the backward pass.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mlxcluster.algorithms.algorithm import Share, Source
from mlxcluster.algorithms.dp import DataParallel
from mlxcluster.algorithms.objective import NO_SUMS, Sums, Update
from mlxcluster.algorithms.placement import TensorPlacement, slice_of
from mlxcluster.algorithms.segment_runner import Chain, SegmentRunner
from mlxcluster.arrays import Array, Params, arrays_of
from mlxcluster.collectives import Group
from mlxcluster.collectives.leaves import FUSE_BELOW_BYTES
from mlxcluster.collectives.schedules import consecutive, split
from mlxcluster.models.segments import Context
from mlxcluster.optim import State


@dataclass(frozen=True)
class Slices:
    """Converts between whole tensors and this rank's slices. `torch_compat` uses it too."""

    group: Group

    def cut(self, whole: Array) -> Array:
        """This rank's slice, as a copy, so that the whole tensor can be freed."""
        return arrays_of(whole).concat([slice_of(whole, self.group.rank, self.group.size)])

    def all_gather(self, slices: Params, dtype: str | None = None, *, ahead: bool = False) -> Any:
        """All-gather the slices, still flat. With `ahead`, asynchronously, as a `Handle`."""
        narrow = {n: arrays_of(x).astype(x, dtype) if dtype else x for n, x in slices.items()}
        return self.group.all_gather(narrow, async_op=ahead)

    def gather(
        self, slices: Params, shapes: Mapping[str, Sequence[int]], dtype: str | None = None
    ) -> Params:
        return {name: x.reshape(shapes[name]) for name, x in self.all_gather(slices, dtype).items()}

    def reduce(self, grads: Params, dtype: str = "float32") -> Params:
        """Reduce-scatter: this rank's slices of the sum over the ranks."""
        flat = {name: arrays_of(g).astype(g, dtype).reshape(-1) for name, g in grads.items()}
        small = sorted(name for name, x in flat.items() if x.shape[0] < FUSE_BELOW_BYTES // 2)
        if len(small) < 2:
            return self.group.reduce_scatter(flat) if flat else {}
        # The group would fuse these into an all-reduce, which sends twice as much.
        cuts = {name: split(flat[name].shape[0], self.group.size) for name in small}
        rows = [[flat[name][cuts[name][rank]] for name in small] for rank in range(self.group.size)]
        others = {name: flat[name] for name in flat.keys() - small}
        totals = self.group.reduce_scatter(others | {small[0]: _padded(rows, dtype)})
        row, places = totals[small[0]][0], consecutive([x.shape[0] for x in rows[self.group.rank]])
        return totals | {name: row[place] for name, place in zip(small, places, strict=True)}


def _padded(rows: Sequence[Sequence[Array]], dtype: str) -> Array:
    """A matrix with each row's pieces end to end."""
    xp, lengths = arrays_of(rows[0][0]), [sum(x.shape[0] for x in row) for row in rows]
    gaps = (xp.zeros([max(lengths) - length], dtype) for length in lengths)
    pieces = [x for row, gap in zip(rows, gaps, strict=True) for x in (*row, gap)]
    return xp.concat(pieces).reshape(len(rows), max(lengths))


class ShardedOptimizer(DataParallel):
    """Stage 1."""

    replicated = False

    @property
    def slices(self) -> Slices:
        return Slices(self.group)

    def placement(self, name: str) -> TensorPlacement:
        return "sharded"

    def exchange(self, state: State, mine: Sums, lr: float) -> tuple[State, Update]:
        state, update = self.update(state, self.slices.reduce(mine.grads), mine, lr)
        return self.publish(state), update

    def publish(self, state: State) -> State:
        shapes = {name: self.setup.tensors[name].shape for name in state.params}
        copies = self.slices.gather(state.params, shapes, self.setup.dtype)
        self.xp.eval(copies)
        return replace(state, copies=copies)


class ShardedGradients(ShardedOptimizer):
    """Stage 2. A model that is not a chain of segments is reduced after each micro-batch."""

    def step(self, state: State, share: Share, lr: float) -> tuple[State, Update]:
        sums, checksum = NO_SUMS, self.xp.zeros(())
        pieces = (
            self._by_block if isinstance(self.setup.objective, SegmentRunner) else self._at_once
        )
        for batch in share.batches:
            for piece in pieces(state, batch):
                sums = sums.plus(piece._replace(grads=self.slices.reduce(piece.grads)))
                # A checksum of this rank's own gradient tells later whether it was finite.
                checksum = sum(map(self.xp.sum, piece.grads.values()), checksum)
                self.xp.eval(sums.grads, checksum)
                del piece
        grads = {n: sums.grads[n] if n in sums.grads else x * 0 for n, x in state.params.items()}
        state, update = self.update(state, grads, sums._replace(grads={"": checksum * 0}), lr)
        return self.publish(state), update

    def blocks(self, state: State, chain: Chain) -> Iterator[tuple[Chain, Params]]:
        """Each segment in turn, with weights that include its own."""
        weights = self.weights(state)
        return (([segment], weights) for segment in chain)

    def _at_once(self, state: State, batch: Any) -> Iterator[Sums]:
        yield self.gradient_sums(self.weights(state), Share([batch], 0, 0.0))

    def _by_block(self, state: State, context: Context | None) -> Iterator[Sums]:
        """A rank with no batch still joins each collective, since the others need its slices."""
        runner, chain, specs = self.runner, self.runner.model.segments, self.setup.tensors
        inputs: list[Array | None] = [None]
        for block, weights in self.blocks(state, chain[:-1]):
            inputs.append(context and runner.forward(block, weights, context, inputs[-1])[0])
        dy = None
        for block, weights in self.blocks(state, chain[::-1]):
            sums, x = NO_SUMS, inputs.pop()
            if context:
                sums, dy = runner.backward(block, weights, context, x, dy)
            trainable = [name for name in block[0].tensors if specs[name].role == "trainable"]
            yield sums._replace(grads=self.filled(sums.grads, trainable))
        yield Sums({}, {}, runner.weight(context) if context else 0.0)


class ShardedWeights(ShardedGradients):
    """Stage 3. Frozen weights are sharded too."""

    def start(self, source: Source | None, root: int = 0) -> State:
        runner, self._frozen = self.runner, Params()
        for name in self.setup.names("frozen"):
            mine = self.slices.cut(runner.model.initial(name))
            self._frozen[name] = runner.narrow(self.xp.asarray(mine))
            self.xp.eval(self._frozen[name])
        return super().start(source, root)

    def publish(self, state: State) -> State:
        return state

    def blocks(self, state: State, chain: Chain) -> Iterator[tuple[Chain, Params]]:
        """Prefetches the next block's weights while this one computes."""
        held, specs = state.params | self._frozen, self.setup.tensors
        wanted = ({n: held[n] for n in segment.tensors if n in held} for segment in chain)
        requests = (self.slices.all_gather(mine, self.setup.dtype, ahead=True) for mine in wanted)
        request = next(requests, None)
        for segment in chain:
            assert request is not None
            flat, request = request.wait(), next(requests, None)
            whole = {name: x.reshape(specs[name].shape) for name, x in flat.items()}
            yield [segment], whole | state.buffers

    def score(self, state: State, contexts: Sequence[Context | None]) -> Sums:
        runner, sums = self.runner, NO_SUMS
        for context in contexts:
            x = None
            for block, weights in self.blocks(state, runner.model.segments):
                if context:
                    x, scalars = runner.forward(block, weights, context, x)
                    sums = sums.plus(Sums({}, scalars, 0.0))
            sums = sums.plus(Sums({}, {}, runner.weight(context) if context else 0.0))
        return sums


ZERO_STAGES = (DataParallel, ShardedOptimizer, ShardedGradients, ShardedWeights)
