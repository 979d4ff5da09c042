"""The leader's extra job: writing a run down, and showing it."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from mlxcluster.arrays import Arrays
from mlxcluster.arrays.files import load_tensors, save_tensors
from mlxcluster.errors import ClusterError
from mlxcluster.optim import State
from mlxcluster.training.application import Record, Summary, Workload
from mlxcluster.training.checkpoints import MOMENTS_FILE, Checkpoint, Manifest, write_checkpoint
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


def restore(checkpoint: Checkpoint, workload: Workload[Any], fresh: State, xp: Arrays) -> Commit:
    """`fresh` says which moments the optimizer keeps. Any that are new to it start at zero."""
    saved, manifest = load_tensors(checkpoint.path / MOMENTS_FILE), checkpoint.manifest
    moments = {
        kind: {
            name: xp.asarray(saved[key]) if (key := f"{kind}/{name}") in saved else zeros
            for name, zeros in tensors.items()
        }
        for kind, tensors in fresh.moments.items()
    }
    state = State(workload.load(checkpoint.path), moments, manifest.updates)
    return Commit(manifest.step, manifest.data_position, state)


@dataclass
class Recorder:
    folder: RunFolder
    display: Display
    workload: Workload[Any]
    xp: Arrays
    settings: dict[str, Any]
    fingerprints: dict[str, str]
    saved_step: int | None

    def step(self, line: Record, records: Sequence[Sequence[Record]]) -> None:
        self._write(line | self.workload.measure(records, validation=False), ROLLOUTS, records)

    def validation(self, step: int, records: Sequence[Sequence[Record]]) -> None:
        line = {"step": step} | self.workload.measure(records, validation=True)
        self._write(line, VALIDATION, records)

    def has_validated(self, step: int) -> bool:
        return any(
            line["step"] == step and "loss" not in line for line in self.folder.read(METRICS)
        )

    def checkpoint(self, commit: Commit) -> None:
        if commit.step == self.saved_step:
            return
        state = commit.state

        def fill(folder: Path) -> None:
            self.workload.save(state.params, folder)
            moments = {
                f"{kind}/{name}": self.xp.to_host(x)
                for kind, tensors in state.moments.items()
                for name, x in tensors.items()
            }
            save_tensors(folder / MOMENTS_FILE, moments)

        self.display.phase("saving")
        manifest = Manifest(
            commit.step, commit.data_position, state.updates, self.settings, self.fingerprints
        )
        with self._writing(f"the checkpoint of step {commit.step}"):
            keep = self.settings["keep_checkpoints"]
            path = write_checkpoint(self.folder.path, manifest, fill, keep)
        self.saved_step = commit.step
        log.debug(f"Saved {path}.")

    def _write(self, line: Record, journal: str, records: Sequence[Sequence[Record]]) -> None:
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
