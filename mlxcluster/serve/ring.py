"""A batch's way through the ranks that hold one model between them.

Activations go from rank to rank in the order of the layers, and then back to the first. That one
holds both the embedding and the head, so a tied pair exists once and no logits travel. Each hop
costs the model's width a token. Links keep their order, so every stage sees the same batches,
and the changes to the cache ride along.
"""

from collections.abc import Callable

from mlxcluster.arrays import Array
from mlxcluster.errors import Timeout
from mlxcluster.inference.engine import OneStage
from mlxcluster.inference.runner import Batch, Change, Piece, Runner
from mlxcluster.serve.channel import POLL_S, Channel
from mlxcluster.serve.cores import Cores
from mlxcluster.serve.plan import Plan


class Ring(OneStage):
    """One rank's place in it. On the first rank, that is the engine's pipeline."""

    def __init__(
        self, runner: Runner, channel: Channel, plan: Plan, rank: int, cores: Cores
    ) -> None:
        super().__init__(runner)
        ranks = plan.ring_of(rank)
        place = ranks.index(rank)
        self.size, self.predictions = len(ranks), 0
        self.is_first, self._is_last = rank == ranks[0], rank == ranks[-1]
        self._channel, self._cores = channel, cores
        self._before, self._after = ranks[place - 1], ranks[(place + 1) % self.size]

    def start(self, batch: Batch, *, alone: bool, x_nd: Array | None = None) -> None:
        """Run this rank's layers, and pass the result on."""
        self._cores.take(alone=alone)
        self.predictions += sum(piece.predicts for piece in batch.pieces)
        if self.size == 1:
            return super().start(batch, alone=alone)
        hidden_nd = self.runner.run(batch, x_nd)
        if self._is_last:
            hidden_nd = self.runner.predicting(hidden_nd, batch.pieces)
        self._channel.send(self._after, [*batch, alone], hidden_nd)

    def finish(self) -> Array:
        return super().finish() if self.size == 1 else self._channel.receive(self._before)[1]

    def dismiss(self) -> None:
        """End the others' `relay`. They must not stop sooner, or the first could wait in vain."""
        if not self._is_last:
            self._channel.send(self._after, None)

    def relay(self, check: Callable[[], object]) -> None:
        """All that the other ranks do. `check` is called while there is nothing."""
        while True:
            try:
                note, hidden_nd = self._channel.receive(self._before, POLL_S)
            except Timeout:
                check()
                continue
            if note is None:
                return self.dismiss()
            tokens, pieces, changes, alone = note
            batch = Batch(tokens, [Piece(*p) for p in pieces], [Change(*c) for c in changes])
            self.start(batch, alone=alone, x_nd=hidden_nd)
