"""The interface between the Trainer's loop and a framework."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

from mlxcluster.arrays import Array, Host
from mlxcluster.collectives import Group
from mlxcluster.errors import Misuse
from mlxcluster.jobs.functions import values
from mlxcluster.trainer import batches
from mlxcluster.trainer.batches import Share
from mlxcluster.trainer.settings import TrainerSettings


class Learner(ABC):
    backend: str
    # As `mlxcluster.init` takes it.
    device_name: str

    def __init__(self, model: Any, settings: TrainerSettings) -> None:
        self.model, self.settings = model, settings

    @abstractmethod
    def weights(self) -> dict[str, Array]:
        """With buffers and frozen parameters."""

    @abstractmethod
    def _load(self, weights: Mapping[str, Host]) -> None: ...

    @abstractmethod
    def draw_seed(self) -> int:
        """From the framework's own generator, so that seeding that fixes the data's order."""

    @abstractmethod
    def running(self, group: Group, seed: int) -> contextlib.AbstractContextManager[None]:
        """A context in which the model is on its device. The methods below run inside it."""

    @abstractmethod
    def make_optimizer(self) -> None: ...

    @abstractmethod
    def learn(self, batch: Any, index: int, scale: float) -> Array | None:
        """Accumulate `scale` times this batch's gradient, and return the loss."""

    @abstractmethod
    def step(self, metrics: Mapping[str, float]) -> None:
        """Add up the ranks' gradients, and update."""

    @abstractmethod
    def evaluate(self, batch: Any, index: int) -> None: ...

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Afterwards each layer has the mode that it had, since a frozen part may stay in eval."""
        modes = [(layer, layer.training) for _, layer in self.model.named_modules()]
        self.model.eval()
        try:
            yield
        finally:
            for layer, was_training in modes:  # Parents come first.
                layer.train(was_training)

    @abstractmethod
    def optimizer_state(self) -> Any: ...

    @abstractmethod
    def load_optimizer_state(self, state: Any) -> None: ...

    def end_epoch(self, metrics: Mapping[str, float]) -> None:  # noqa: B027
        """For schedules that go by the epoch."""

    def gpus(self) -> int:
        return 1

    def shares(self, data: Any, group: Group, seed: int, epoch: int) -> Iterator[Share]:
        return batches.sliced(data, group, is_first_pass=not epoch)

    def pin(self, data: Any) -> Any:
        """What to send so that the ranks get the caller's data, whatever their script makes."""
        return {"batches": data} if isinstance(data, list | tuple) and is_small(data) else None

    def unpin(self, data: Any, pinned: Any) -> Any:
        return pinned["batches"] if pinned else data

    def load(self, weights: Mapping[str, Host], origin: object) -> None:
        mine = {name: tuple(x.shape) for name, x in self.weights().items()}
        theirs = {name: x.shape for name, x in weights.items()}
        for name in sorted(x for x in mine | theirs if mine.get(x) != theirs.get(x)):
            here, there = (
                f"of shape {x[name]}" if name in x else "missing" for x in (mine, theirs)
            )
            raise Misuse(f"{name} is {here} in the model, and {there} in {origin}.")
        self._load(weights)


def loss_of(output: Any) -> Array | None:
    """From what `training_step` returned. None skips the batch."""
    loss = output.get("loss", "a dict without it") if isinstance(output, Mapping) else output
    if loss is not None and not (values.is_array(loss) and all(n == 1 for n in loss.shape)):
        what = f"an array of shape {tuple(loss.shape)}" if values.is_array(loss) else repr(loss)
        raise Misuse(f"training_step must return the batch's mean loss as an array, not {what}.")
    return loss


def is_small(value: Any) -> bool:
    """Whether it can be sent, in a quarter of the size limit, which several values share."""
    sizes: list[int] = []
    try:
        values.outline(value, "", lambda host: sizes.append(host.nbytes))
    except values.Unsendable:
        return False
    return sum(sizes) < values.MAX_BYTES // 4
