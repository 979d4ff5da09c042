"""Epochs, batches and steps, on one rank.

A loader's batch is that of the whole job, and each rank takes a share of it. A rank's loss counts
by its share's size, so the summed gradient is the one that a lone process would get.
"""

import contextlib
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlxcluster.arrays import arrays_of
from mlxcluster.cluster.program import report
from mlxcluster.collectives import Group
from mlxcluster.errors import Misuse
from mlxcluster.trainer import checkpoint
from mlxcluster.trainer.checkpoint import Checkpoint
from mlxcluster.trainer.learner import Learner
from mlxcluster.trainer.metrics import BETWEEN, TRAINING, VALIDATION, Metrics

if TYPE_CHECKING:
    from mlxcluster.trainer.trainer import Trainer


class Loop:
    def __init__(
        self, trainer: "Trainer", learner: Learner, group: Group, seed: int, run: Path | None = None
    ) -> None:
        """Rank 0's seed counts, and that rank writes to the folder `run`."""
        self._trainer, self._learner, self._group = trainer, learner, group
        self._seed, self._run = group.gather_json(seed, "fit")[0], run
        self._settings, self._batch = learner.settings, 0
        self.is_quiet = group.rank > 0 or not self._settings.enable_progress_bar

    def fit(self, data: Sequence[Any], resume: Checkpoint | None) -> None:
        """`data` is that for training, and that for validation or None."""
        trainer, learner = self._trainer, self._learner
        trainer.current_epoch = trainer.global_step = 0
        trainer.callback_metrics, trainer.should_stop = {}, False
        if resume:
            learner.load(resume.weights(), resume.path)
            trainer.adopt(resume)
            self._seed, self._batch = resume.seed, resume.batch
        with self._running():
            learner.make_optimizer()
            if resume and resume.optimizer:
                learner.load_optimizer_state(resume.optimizer_state())
            self._hook("on_train_start")
            saved_at = None
            while trainer.current_epoch < self._settings.epochs and not self._is_done():
                self._epoch(*data)
                saved_at = self._save()
                if any(self._group.gather_json(trainer.should_stop, "should_stop")):
                    break
            self._hook("on_train_end")
            if not saved_at:
                self._save()

    def validate(self, data: Any) -> dict[str, float]:
        with self._running():
            found = self._validate(data)
            self._show(found)
            return found

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        trainer, learner, group = self._trainer, self._learner, self._group
        trainer.global_rank, trainer.world_size, trainer.metrics = group.rank, group.size, Metrics()
        if group.size > 1:
            mine = {name: arrays_of(x).to_host(x) for name, x in learner.weights().items()}
            learner.load(group.broadcast(mine), "rank 0's")
        learner.model.trainer = trainer
        try:
            with learner.running(group, self._seed):
                yield
        finally:
            learner.model.trainer = None

    def _epoch(self, train: Any, val: Any) -> None:
        trainer, learner, metrics = self._trainer, self._learner, self._trainer.metrics
        every, epoch = self._settings.accumulate_grad_batches, trainer.current_epoch
        self._hook("on_train_epoch_start")
        shares = learner.shares(train, self._group, self._seed, epoch)
        began_at, metrics.phase = self._batch, TRAINING
        for index, share in itertools.islice(enumerate(shares), began_at, None):
            if self._is_done():
                break
            loss = learner.learn(share.batch, index, share.size / share.whole / every)
            if loss is not None and not metrics.has_logged("loss"):
                metrics.log("loss", loss, False, True, "mean", None)
            self._batch = index + 1
            if self._batch % every == 0:
                self._step(share.size)
            metrics.count(share.size)
        else:
            if not self._batch:
                raise Misuse(
                    f"The training data has no batch in epoch {epoch + 1}. A generator lasts for "
                    "one pass, so pass the function that makes it."
                )
            if self._batch % every and self._batch > began_at:
                self._step(0)
            self._batch = 0
        found = self._take(TRAINING)
        if val is not None:
            found |= self._validate(val)
        self._hook("on_train_epoch_end")
        found |= self._take()
        if not self._batch:
            learner.end_epoch(trainer.callback_metrics)
            trainer.current_epoch += 1
        self._show({"epoch": epoch + 1, "step": trainer.global_step} | found)

    def _step(self, examples: int) -> None:
        trainer = self._trainer
        self._learner.step(trainer.callback_metrics)
        trainer.global_step += 1
        if trainer.global_step % self._settings.log_every_n_steps == 0:
            trainer.metrics.count(examples)
            if found := self._take():
                self._show({"step": trainer.global_step} | found)

    def _validate(self, data: Any) -> dict[str, float]:
        learner, metrics = self._learner, self._trainer.metrics
        self._hook("on_validation_epoch_start")
        with learner.evaluating():
            metrics.phase = VALIDATION
            for index, share in enumerate(learner.shares(data, self._group, self._seed, 0)):
                learner.evaluate(share.batch, index)
                metrics.count(share.size)
            found = self._take(VALIDATION)
            self._hook("on_validation_epoch_end")
        return found | self._take()

    def _hook(self, name: str) -> None:
        self._trainer.metrics.phase = BETWEEN
        getattr(self._learner.model, name)()
        self._trainer.metrics.count(1)

    def _take(self, epoch_of: str | None = None) -> dict[str, float]:
        found = self._trainer.metrics.take(self._group, epoch_of)
        self._trainer.callback_metrics |= found
        return found

    def _is_done(self) -> bool:
        most = self._settings.max_steps
        return most is not None and self._trainer.global_step >= most

    def _show(self, line: dict[str, Any]) -> None:
        if not self.is_quiet:
            report(**line)
        if self._run and self._group.rank == 0:
            self._run.mkdir(parents=True, exist_ok=True)
            with (self._run / "metrics.jsonl").open("a", encoding="utf-8") as file:
                print(json.dumps(line), file=file)

    def _save(self) -> Path | None:
        trainer, learner = self._trainer, self._learner
        if self._run and self._group.rank == 0:
            trainer.checkpoint_path = checkpoint.save(
                self._run,
                learner.weights(),
                learner.optimizer_state(),
                learner.model.hparams,
                epoch=trainer.current_epoch,
                batch=self._batch,
                step=trainer.global_step,
                seed=self._seed,
                metrics=trainer.callback_metrics,
            )
            return trainer.checkpoint_path
        return None
