"""A workload whose model is a chain of segments, and so runs under every algorithm."""

import abc
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mlxcluster.arrays import Host
from mlxcluster.arrays.streamed import load_tensor, save_streamed
from mlxcluster.collectives import Group
from mlxcluster.models.segments import Fetch, SegmentedModel
from mlxcluster.training.sampler import Draw

MODEL_FILE = "model.safetensors"


class SegmentedWorkload(abc.ABC):
    """Supplies batches, and saves and loads. The algorithm takes gradients and validates.

    The mean of each of the model's sums is a metric: "loss" and "val_loss", "accuracy" and
    "val_accuracy". Batches should be host data, which the segments that need it put on the device.
    """

    model: SegmentedModel

    @abc.abstractmethod
    def batch(self, step: int, draws: Sequence[Draw]) -> Any:
        """A micro-batch of at least one example. It may not depend on the rank that asks."""

    @abc.abstractmethod
    def held_out(self, examples: Sequence[int]) -> Any:
        """A batch of these validation examples."""

    def tokens(self, batch: Any) -> int:
        """A batch's tokens without padding, for tokens per second. 0 if it is not text."""
        return 0

    def check_fleet(self, group: Group) -> None:  # noqa: B027
        """Raise on every rank unless all compute the same model, as our own segments do."""

    def save(self, fetch: Fetch, folder: Path) -> None:
        """`fetch` gives any of the model's tensors, perhaps from other ranks. Keep few at once."""
        names = self.model.names("trainable", "buffer")
        save_streamed(folder / MODEL_FILE, {n: self.model.tensors[n].shape for n in names}, fetch)

    def load(self, folder: Path, name: str) -> Host:
        """A trainable tensor or a buffer that `save` wrote, as a host array."""
        return load_tensor(folder / MODEL_FILE, name)
