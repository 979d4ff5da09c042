"""The leader's extra job: writing a run down, and showing it."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from mlxcluster.algorithms import Source
from mlxcluster.arrays import Host
from mlxcluster.arrays.files import tensor_shapes
from mlxcluster.arrays.streamed import load_tensor, save_streamed
from mlxcluster.errors import ClusterError
from mlxcluster.optim import State
from mlxcluster.training.application import Record, Summary
from mlxcluster.training.checkpoints import MOMENTS_FILE, Checkpoint, Manifest, write_checkpoint
from mlxcluster.training.course import Course, Records
from mlxcluster.training.run_folder import METRICS, ROLLOUTS, VALIDATION, RunFolder

log = logging.getLogger(__name__)


class Display(Protocol):
    def summary(self, summary: Summary) -> None: ...
    def start(self, step: int, total_steps: int) -> None: ...
    def phase(self, what: str) -> None: ...
    def metrics(self, line: Record) -> None: ...


@dataclass(frozen=True)
class Commit:
    """All that the next step needs. A step either replaces it whole or leaves it alone."""

    step: int
    data_position: int
    state: State


class CannotWrite(ClusterError):
    pass


def restore(checkpoint: Checkpoint, course: Course) -> Source:
    file = checkpoint.path / MOMENTS_FILE

    def moment(kind: str, name: str) -> Host:
        return load_tensor(file, f"{kind}/{name}")

    kinds = sorted({key.partition("/")[0] for key in tensor_shapes(file)})
    moments = {kind: partial(moment, kind) for kind in kinds}
    return Source(course.saved(checkpoint.path), moments, checkpoint.manifest.updates)


@dataclass
class Recorder:
    folder: RunFolder
    display: Display
    course: Course
    settings: dict[str, Any]
    fingerprints: dict[str, str]
    saved_step: int | None

    def step(self, line: Record, records: Records, layer_norms: Mapping[str, float]) -> None:
        self._write(line, ROLLOUTS, records)

    def validation(self, line: Record, records: Records) -> None:
        self._write(line, VALIDATION, records)

    def has_validated(self, step: int) -> bool:
        return any(
            line["step"] == step and "loss" not in line for line in self.folder.read(METRICS)
        )

    def checkpoint(self, commit: Commit, source: Source) -> None:
        """`source` is the commit's state, of which this rank may hold only a part."""
        if commit.step == self.saved_step:
            return
        shapes = {
            f"{kind}/{name}": tensor.shape
            for kind in source.moments
            for name, tensor in self.course.tensors.items()
            if tensor.role == "trainable"
        }

        def moment(key: str) -> Host:
            kind, _, name = key.partition("/")
            return source.moments[kind](name)

        def fill(folder: Path) -> None:
            self.course.save(source.tensor, folder)
            save_streamed(folder / MOMENTS_FILE, shapes, moment)

        self.display.phase("saving")
        manifest = Manifest(
            commit.step, commit.data_position, source.updates, self.settings, self.fingerprints
        )
        with self._writing(f"the checkpoint of step {commit.step}"):
            keep = self.settings["keep_checkpoints"]
            path = write_checkpoint(self.folder.path, manifest, fill, keep)
        self.saved_step = commit.step
        log.debug(f"Saved {path}.")

    def _write(self, line: Record, journal: str, records: Records) -> None:
        with self._writing(f"the records of step {line['step']}"):
            self.folder.append(journal, ({"step": line["step"], **r} for rs in records for r in rs))
            self.folder.append(METRICS, [line])
        self.display.metrics(line)

    @contextlib.contextmanager
    def _writing(self, what: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CannotWrite(
                f"Cannot write {what} to {self.folder.path}: {error.strerror or error}. "
                "Earlier checkpoints are whole. Free some space, or resume with another --out."
            ) from error
