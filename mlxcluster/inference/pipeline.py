"""`Pipeline`: one rank's part in taking the engine's batches round a ring of stages."""

from collections.abc import Callable
from typing import Any

from mlxcluster.arrays import Array
from mlxcluster.errors import Timeout
from mlxcluster.inference.batch import Batch, Change, Piece
from mlxcluster.inference.ring import Ring, Way
from mlxcluster.inference.runner import Runner


class Pipeline:
    """The ring's ranks make theirs together. The first rank's is the engine's."""

    def __init__(self, runner: Runner, ring: Ring | None = None) -> None:
        self.runner, self.ring = runner, ring or Ring()
        self.stages = runner.stages = self.ring.size
        self.forks_anywhere = all(self.ring.gather(runner.forks_anywhere))

    def start(self, batch: Batch, *, alone: bool, x_nd: Array | None = None) -> None:
        """Run this rank's layers, and pass the result on, with the changes to the cache.

        A batch is `alone` if no other is under way with it.
        """
        hidden_nd = self.runner.run(batch, x_nd)
        if self.ring.is_last:
            hidden_nd = self.runner.predicting(hidden_nd, batch.pieces)
        self.ring.send(Way.FORWARD, [*batch, alone], hidden_nd)

    def finish(self) -> Array:
        """Of the oldest batch, the last block's rows that predict a token."""
        return self.ring.receive(self.runner.xp, Way.FORWARD).array

    def dismiss(self) -> None:
        """End the others' `relay`. They must not stop sooner, or the first could wait in vain."""
        self.ring.pass_on(None)

    def relay(self, check: Callable[[], object] = bool, every_s: float | None = None) -> None:
        """All that the other ranks do. While there is nothing, `check` is called so often."""
        while True:
            try:
                _, note, x_nd = self.ring.receive(self.runner.xp, Way.FORWARD, timeout_s=every_s)
            except Timeout:
                check()
                continue
            if note is None:
                return self.dismiss()
            self._relay(note, x_nd)

    def _relay(self, note: Any, x_nd: Array, /) -> None:
        tokens, pieces, changes, alone = note
        batch = Batch(tokens, [Piece(*p) for p in pieces], [Change(*c) for c in changes])
        self.start(batch, alone=alone, x_nd=x_nd)
