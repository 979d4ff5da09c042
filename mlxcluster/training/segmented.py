"""A workload whose model is a chain of segments, and so runs under every algorithm."""

import abc
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mlxcluster.algorithms import Algorithm
from mlxcluster.algorithms.segment_runner import SegmentRunner
from mlxcluster.arrays import Backend, Params
from mlxcluster.arrays.streamed import load_tensor, save_streamed
from mlxcluster.collectives import Group
from mlxcluster.models.segments import Context, Fetch, SegmentedModel
from mlxcluster.optim import State
from mlxcluster.training.application import Record, Records, Workload
from mlxcluster.training.sampler import Draw

MODEL_FILE = "model.safetensors"


class SegmentedWorkload(Workload):
    """Supplies batches, and saves and loads. The algorithm takes gradients and validates.

    The mean of each of the model's sums is a metric: "loss" and "val_loss", "accuracy" and
    "val_accuracy". Batches should be host data, which the segments that need it put on the device.
    """

    def __init__(self, model: SegmentedModel, xp: Backend, dtype: str, seed: int) -> None:
        self.model, self.tensors = model, model.tensors
        self.objective = SegmentRunner(model, xp, dtype)
        self._xp, self._seed = xp, seed

    @abc.abstractmethod
    def batch(self, draws: Sequence[Draw]) -> Any:
        """A batch of these training examples."""

    @abc.abstractmethod
    def held_out(self, examples: Sequence[int]) -> Any:
        """A batch of these validation examples."""

    def initial(self) -> Fetch:
        return self.model.initial

    def collect(
        self, weights: Params, step: int, draws: Sequence[Draw], group: Group | None = None
    ) -> tuple[Context, Records]:
        seed = hash((self._seed, draws[0].position)) % 2**32
        return Context(self._xp, self.batch(draws), True, seed), []

    def validate(self, algorithm: Algorithm, state: State, examples: int) -> tuple[Record, Records]:
        means = algorithm.evaluate(
            state, examples, lambda some: Context(self._xp, self.held_out(some), False)
        )
        return {f"val_{name}": mean for name, mean in means.items()}, []

    def save(self, fetch: Fetch, folder: Path) -> None:
        names = self.model.names("trainable", "buffer")
        save_streamed(folder / MODEL_FILE, {n: self.tensors[n].shape for n in names}, fetch)

    def saved(self, folder: Path) -> Fetch:
        return functools.partial(load_tensor, folder / MODEL_FILE)
