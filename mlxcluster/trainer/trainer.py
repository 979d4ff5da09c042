"""The Trainer, which decides where a fit runs."""

import itertools
import os
import re
import tempfile
import time
from pathlib import Path
from typing import Any

from mlxcluster.cluster.launch.rank_env import read_rank_env
from mlxcluster.cluster.program import current, init
from mlxcluster.collectives import Group
from mlxcluster.disk import numbered_names
from mlxcluster.errors import Misuse
from mlxcluster.paths import expanded
from mlxcluster.trainer import checkpoint, ranks
from mlxcluster.trainer.checkpoint import Checkpoint
from mlxcluster.trainer.learner import Learner
from mlxcluster.trainer.loop import Loop
from mlxcluster.trainer.metrics import Metrics
from mlxcluster.trainer.module import Trainable
from mlxcluster.trainer.ranks import Handover
from mlxcluster.trainer.settings import TrainerSettings

# The script's fits, counted alike in the caller and in its ranks.
_numbers = itertools.count()


class Trainer:
    def __init__(
        self,
        max_epochs: int | None = None,
        accelerator: str = "auto",
        devices: int | str = 1,
        num_nodes: int = 1,
        target: str = "auto",
        precision: int | str = "32-true",
        accumulate_grad_batches: int = 1,
        **more: Any,
    ) -> None:
        """docs/trainer.md lists the other arguments."""
        given = {"max_epochs": max_epochs, "accelerator": accelerator, "precision": precision}
        given |= {"devices": devices, "num_nodes": num_nodes, "target": target}
        given |= {"accumulate_grad_batches": accumulate_grad_batches}
        self._settings = TrainerSettings.of(given | more)
        self.current_epoch = self.global_step = self.global_rank = 0
        self.world_size, self.should_stop = 1, False
        self.callback_metrics: dict[str, float] = {}
        self.checkpoint_path: Path | None = None
        self.metrics = Metrics()

    @property
    def max_epochs(self) -> int | None:
        return self._settings.max_epochs

    @property
    def is_global_zero(self) -> bool:
        return self.global_rank == 0

    def fit(
        self,
        model: Trainable,
        train_dataloaders: Any,
        val_dataloaders: Any = None,
        *,
        ckpt_path: str | os.PathLike[str] | None = None,
    ) -> None:
        """Afterwards `model` holds the trained weights, wherever the training ran."""
        learner, settings, number = self._learner(model), self._settings, next(_numbers)
        data, seed = (train_dataloaders, val_dataloaders), learner.draw_seed()
        if val_dataloaders is not None and type(model).validation_step is Trainable.validation_step:
            model.validation_step(None, 0)  # Raises now, and not after an epoch.
        if handover := Handover.received():
            self._fit_as_a_rank(handover, number, learner, data, seed, ckpt_path)
            return
        resume = checkpoint.read(ckpt_path) if ckpt_path else None
        devices, group = settings.devices or learner.gpus(), _group(learner)
        if group.size > 1 or (devices == 1 and not settings.uses_the_queue):
            run = self._run_folder(model) if group.rank == 0 else None
            Loop(self, learner, group, seed, run).fit(data, resume)
            if run and self.checkpoint_path:
                ranks.finished[number] = checkpoint.read(run)
            return
        script = ranks.calling_script()
        run = self._run_folder(model) or ranks.scratch_folder()
        with tempfile.TemporaryDirectory(prefix="mlxcluster-") as folder:
            Handover.write(Path(folder), number, learner, data, seed, resume)
            try:
                ranks.run(script, Path(folder), run, learner, devices)
            finally:
                if not any(run.iterdir()):
                    run.rmdir()
        ranks.finished[number] = result = checkpoint.read(run)
        learner.load(result.weights(), result.path)
        self.adopt(result)
        self.world_size = devices * settings.num_nodes
        self.checkpoint_path = result.path if settings.enable_checkpointing else None

    def validate(self, model: Trainable, dataloaders: Any) -> list[dict[str, float]]:
        """In this process. As in Lightning, the metrics come in a list of one."""
        learner = self._learner(model)
        group = Group(None, learner.backend) if Handover.received() else _group(learner)
        return [Loop(self, learner, group, 0).validate(dataloaders)]

    def adopt(self, saved: Checkpoint) -> None:
        self.current_epoch, self.global_step = saved.epoch, saved.step
        self.callback_metrics, self.checkpoint_path = dict(saved.metrics), saved.path

    def _fit_as_a_rank(
        self,
        handover: Handover,
        number: int,
        learner: Learner,
        data: Any,
        seed: int,
        ckpt_path: Any,
    ) -> None:
        """A rank reruns the script for one fit. Earlier fits are replayed from their results."""
        if number == handover.number:
            learner.load(handover.weights(), "the model of the process that called fit")
            data = [learner.unpin(*pair) for pair in zip(data, handover.pinned(), strict=True)]
            with init(backend=learner.backend, device=learner.device_name) as group:
                Loop(self, learner, group, handover.seed, handover.run).fit(data, handover.resume())
            raise SystemExit(0)
        if earlier := handover.earlier(number):
            learner.load(earlier.weights(), earlier.path)
            self.adopt(earlier)
            return
        loop = Loop(self, learner, Group(None, learner.backend), seed)
        loop.is_quiet = True
        loop.fit(data, checkpoint.read(ckpt_path) if ckpt_path else None)

    def _learner(self, model: Trainable) -> Learner:
        if not isinstance(model, Trainable):
            raise Misuse(
                f"A Trainer takes a torch_compat.Module or an mlxcluster.Module, and "
                f"{type(model).__name__} is neither. Derive it from one of those."
            )
        return model.learner(self._settings)

    def _run_folder(self, model: Trainable) -> Path | None:
        if not self._settings.enable_checkpointing:
            return None
        name = re.sub(r"\W", "_", type(model).__name__)
        parent = expanded(self._settings.default_root_dir).absolute() / "checkpoints" / name
        for stamp in numbered_names(time.strftime("%Y%m%d-%H%M%S")):
            try:
                (run := parent / stamp).mkdir(parents=True)
                break
            except FileExistsError:
                continue
            except OSError as error:
                raise Misuse(
                    f"Cannot make {run}: {error.strerror}. Set default_root_dir."
                ) from None
        return run


def _group(learner: Learner) -> Group:
    """Under a launcher, such as torchrun or `submit --nodes`, this process is a rank already."""
    if (current() or read_rank_env()).size > 1:
        return init(backend=learner.backend, device=learner.device_name)
    return Group(None, learner.backend)
