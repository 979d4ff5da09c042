"""A server's pipeline, which also changes adapters, counts tokens and shares the cores."""

from typing import Any

from mlxcluster.arrays import Array
from mlxcluster.inference.batch import Batch
from mlxcluster.inference.pipeline import Pipeline
from mlxcluster.inference.ring import Ring, Way
from mlxcluster.inference.runner import Runner
from mlxcluster.serve.adapters import Adapters, AdapterStack
from mlxcluster.serve.cores import Cores

_ADAPTERS = "adapters"


class ServingPipeline(Pipeline):
    def __init__(self, runner: Runner, ring: Ring, cores: Cores, stack: AdapterStack) -> None:
        super().__init__(runner, ring)
        self.predictions, self._cores, self._stack = 0, cores, stack
        runner.adapters = []

    def start(self, batch: Batch, *, alone: bool, x_nd: Array | None = None) -> None:
        self._cores.take(alone=alone)
        self.predictions += sum(piece.predicts for piece in batch.pieces)
        super().start(batch, alone=alone, x_nd=x_nd)

    def hold(self, adapters: Adapters) -> None:
        """Links keep their order, so every stage changes between the same two batches."""
        if not self.ring.is_last:
            self.ring.send(Way.FORWARD, _ADAPTERS, adapters)
        self._stack.hold(adapters)
        self.runner.decoder, self.runner.adapters = self._stack.predictor.decoder(), list(adapters)

    def _relay(self, note: Any, arrays: Any) -> None:
        if note != _ADAPTERS:
            return super()._relay(note, arrays)
        to_host = self.runner.xp.to_host
        self.hold(
            {
                id_: pairs and {path: (to_host(a), to_host(b)) for path, (a, b) in pairs.items()}
                for id_, pairs in arrays.items()
            }
        )
