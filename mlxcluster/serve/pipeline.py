"""A server's pipeline, which also counts its tokens and shares the machine's cores."""

from mlxcluster.arrays import Array
from mlxcluster.inference.batch import Batch
from mlxcluster.inference.pipeline import Pipeline
from mlxcluster.inference.ring import Ring
from mlxcluster.inference.runner import Runner
from mlxcluster.serve.cores import Cores


class ServingPipeline(Pipeline):
    def __init__(self, runner: Runner, ring: Ring, cores: Cores) -> None:
        super().__init__(runner, ring)
        self.predictions, self._cores = 0, cores

    def start(self, batch: Batch, *, alone: bool, x_nd: Array | None = None) -> None:
        self._cores.take(alone=alone)
        self.predictions += sum(piece.predicts for piece in batch.pieces)
        super().start(batch, alone=alone, x_nd=x_nd)
