"""A batch's way through the ranks that hold one model between them.

Activations go from rank to rank in the order of the layers, and then back to the first. That one
holds both the embedding and the head, so a tied pair exists once and no logits travel. Each hop
costs the model's width a token. Links keep their order, so every stage sees the same batches,
and the changes to the cache ride along.
"""

from collections import deque
from collections.abc import Callable, Sequence

from mlxcluster.arrays import Array
from mlxcluster.errors import Timeout
from mlxcluster.lm.stage import Change, Piece, Stage
from mlxcluster.serve.channel import POLL_S, Channel
from mlxcluster.serve.cores import Cores
from mlxcluster.serve.plan import Plan
from mlxcluster.serve.scheduler import Batch


class Ring:
    """One rank's place in it."""

    def __init__(self, stage: Stage, channel: Channel, plan: Plan, rank: int, cores: Cores) -> None:
        ranks = plan.ring_of(rank)
        place = ranks.index(rank)
        self.stage, self.size, self.predictions = stage, len(ranks), 0
        self.is_first, self._is_last = rank == ranks[0], rank == ranks[-1]
        self._channel, self._cores = channel, cores
        self._before, self._after = ranks[place - 1], ranks[(place + 1) % self.size]
        self._kept: deque[Array] = deque()  # In a ring of one.
        cores.divide(plan, rank)

    def start(self, batch: Batch, *, alone: bool) -> None:
        """On the first rank. A batch is `alone` if no other is in the ring with it."""
        hidden_nd = self.stage.embed(batch.tokens, batch.pieces)
        self._pass_on(hidden_nd, batch.pieces, batch.changes, alone)

    def finish(self) -> Array:
        """On the first rank: of the oldest batch, the last block's rows that predict a token."""
        return self._kept.popleft() if self.size == 1 else self._channel.receive(self._before)[1]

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
            pieces, changes, alone = note
            self._pass_on(
                hidden_nd, [Piece(*p) for p in pieces], [Change(*c) for c in changes], alone
            )

    def _pass_on(
        self, hidden_nd: Array, pieces: Sequence[Piece], changes: Sequence[Change], alone: bool
    ) -> None:
        self._cores.take(self.stage.network, alone=alone)
        hidden_nd = self.stage.run(hidden_nd, pieces, changes)
        self.predictions += sum(piece.predicts for piece in pieces)
        if self._is_last:
            hidden_nd = self.stage.predicting(hidden_nd, pieces)
        if self.size == 1:
            self._kept.append(hidden_nd)
        else:
            self._channel.send(self._after, [pieces, changes, alone], hidden_nd)
