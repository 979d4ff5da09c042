"""What a model of either framework gains: the hooks that a Trainer calls, and `log`."""

import inspect
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from mlxcluster.errors import Misuse
from mlxcluster.trainer import checkpoint
from mlxcluster.trainer.learner import Learner
from mlxcluster.trainer.settings import TrainerSettings

if TYPE_CHECKING:
    from mlxcluster.trainer.trainer import Trainer

M = TypeVar("M", bound="Trainable")


class Hyperparameters(dict[str, Any]):
    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"There is no hyperparameter {name}.")
        return self[name]

    __setattr__ = dict.__setitem__


class Trainable:
    # Set while a Trainer works on it.
    trainer: "Trainer | None" = None

    def training_step(self, batch: Any, batch_idx: int) -> Any:
        """The batch's mean loss, a dict with it under "loss", or None to skip the batch."""
        raise Misuse(f"{type(self).__name__} needs a training_step(self, batch, batch_idx).")

    def validation_step(self, batch: Any, batch_idx: int) -> Any:
        """What it passes to `log` is averaged over the data."""
        raise Misuse(f"{type(self).__name__} needs a validation_step(self, batch, batch_idx).")

    def configure_optimizers(self) -> Any:
        raise Misuse(f"{type(self).__name__} needs a configure_optimizers(self).")

    def on_train_start(self) -> None: ...
    def on_train_epoch_start(self) -> None: ...
    def on_validation_epoch_start(self) -> None: ...
    def on_validation_epoch_end(self) -> None: ...
    def on_train_epoch_end(self) -> None: ...
    def on_train_end(self) -> None: ...

    def log(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        *,
        reduce_fx: str = "mean",
        sync_dist: bool = True,
        batch_size: int | None = None,
    ) -> None:
        """Every value is shown and is combined over the ranks, whatever the flags for that say."""
        if self.trainer:
            self.trainer.metrics.log(name, value, on_step, on_epoch, reduce_fx, batch_size)

    def log_dict(self, values: Mapping[str, Any], **options: Any) -> None:
        for name, value in values.items():
            self.log(name, value, **options)

    def save_hyperparameters(self, *names: str, ignore: Sequence[str] | str = ()) -> None:
        """Call it in `__init__`, whose arguments then are `hparams`, and in the checkpoint."""
        frame = inspect.currentframe()
        assert frame and frame.f_back
        listed, _, rest, given = inspect.getargvalues(frame.f_back)
        found = {name: given[name] for name in listed[1:]} | (given[rest] if rest else {})
        left_out = [ignore] if isinstance(ignore, str) else ignore
        self.hparams.update({x: found[x] for x in names or found if x not in left_out})

    @property
    def hparams(self) -> Hyperparameters:
        return vars(self).setdefault("_hparams", Hyperparameters())

    @property
    def current_epoch(self) -> int:
        return self.trainer.current_epoch if self.trainer else 0

    @property
    def global_step(self) -> int:
        return self.trainer.global_step if self.trainer else 0

    @property
    def global_rank(self) -> int:
        return self.trainer.global_rank if self.trainer else 0

    @classmethod
    def load_from_checkpoint(cls: type[M], path: str | os.PathLike[str], **arguments: Any) -> M:
        """`arguments` go to the constructor, and win over the saved hyperparameters."""
        saved = checkpoint.read(path)
        model = cls(**saved.hparams | arguments)
        model.learner(TrainerSettings()).load(saved.weights(), saved.path)
        return model

    def learner(self, settings: TrainerSettings) -> Learner:
        raise NotImplementedError
