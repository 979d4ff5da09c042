"""Writing a run down. Every rank has a recorder, and those that keep a folder write."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from mlxcluster.algorithms import Source
from mlxcluster.arrays import Host
from mlxcluster.arrays.files import tensor_shapes
from mlxcluster.arrays.streamed import load_tensor, save_streamed
from mlxcluster.errors import ClusterError
from mlxcluster.optim import State
from mlxcluster.training.application import Record, Summary
from mlxcluster.training.checkpoints import (
    MOMENTS_FILE,
    Checkpoint,
    Manifest,
    newest_whole_step,
    write_checkpoint,
)
from mlxcluster.training.course import Course, Records
from mlxcluster.training.keeper import Keeper
from mlxcluster.training.run_folder import METRICS, ROLLOUTS, VALIDATION, RunFolder

log = logging.getLogger(__name__)


class Display(Protocol):
    def summary(self, summary: Summary) -> None: ...
    def start(self, step: int, total_steps: int) -> None: ...
    def phase(self, what: str) -> None: ...
    def metrics(self, line: Record) -> None: ...


class Entry(NamedTuple):
    """What the journals get of a step, or of a validation."""

    line: Record
    records: Records


@dataclass(frozen=True)
class Commit:
    """All that the next step needs. A step either replaces it whole or leaves it alone."""

    step: int
    data_position: int
    state: State
    # Of the round that led here, in case its keeper is lost before it has written them.
    last: Sequence[Entry] = ()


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
    settings: dict[str, Any]
    fingerprints: dict[str, str]
    # Who this is, in a job where another rank may take the folder over.
    me: Keeper | None
    held: contextlib.ExitStack  # Until the run ends.
    saved_step: int | None = None
    is_keeper: bool = False
    is_holder: bool = False  # Of checkpoints too.

    def take_over(self, epoch: int, elsewhere: Sequence[str]) -> None:
        """From now on, the rank that kept it before finds that it may not write."""
        assert self.me
        folder, before = self.folder, Keeper.of(self.folder.path)
        with self.writing("the settings"):
            Keeper(self.me.run, self.me.node, epoch, elsewhere).sign(folder.path)
            self.is_keeper = True
            if not before or before.node != self.me.node:
                folder.adopt(self.settings, self.held)
                self.saved_step = newest_whole_step(folder.path)

    def let_go(self) -> None:
        """The run has ended, so this folder is not left behind."""
        if self.me and self.may_write:
            with contextlib.suppress(OSError):
                self.me.sign(self.folder.path)

    def write(self, entry: Entry) -> None:
        line, journal = entry.line, ROLLOUTS if "loss" in entry.line else VALIDATION
        if self.may_write:
            with self.writing(f"the records of step {line['step']}"):
                records = ({"step": line["step"], **r} for rs in entry.records for r in rs)
                self.folder.append(journal, records)
                self.folder.append(METRICS, [line])

    def end_journals_at(self, step: int, last: Sequence[Entry]) -> None:
        """A keeper that was lost may have written more than was committed, or less."""
        with self.writing("the journals"):
            final = self.folder.cut(METRICS, step)
            written = final["step"] if final else 0
            self.folder.cut(ROLLOUTS, written)
            self.folder.cut(VALIDATION, written - (not self.has_validated(written)))
        for entry in last:
            if entry.line["step"] > written:
                self.write(entry)

    def has_validated(self, step: int) -> bool:
        line = self.folder.last(METRICS)
        return line is not None and line["step"] == step and "loss" not in line

    def checkpoint(self, commit: Commit, course: Course, source: Source) -> None:
        """`source` is the commit's state, of which this rank may hold only a part."""
        shapes = {
            f"{kind}/{name}": tensor.shape
            for kind in source.moments
            for name, tensor in course.tensors.items()
            if tensor.role == "trainable"
        }

        def moment(key: str) -> Host:
            kind, _, name = key.partition("/")
            return source.moments[kind](name)

        def fill(folder: Path) -> None:
            course.save(source.tensor, folder)
            save_streamed(folder / MOMENTS_FILE, shapes, moment)

        facts = commit.step, commit.data_position, source.updates
        if commit.step != self.saved_step:
            self.save(Manifest(*facts, self.settings, self.fingerprints), fill)

    def save(self, manifest: Manifest, fill: Callable[[Path], None]) -> None:
        def fill_as_keeper(draft: Path) -> None:
            fill(draft)
            if self.is_replaced:
                raise FileNotFoundError

        with self.writing(f"the checkpoint of step {manifest.step}"):
            keep = self.settings["keep_checkpoints"]
            path = write_checkpoint(self.folder.path, manifest, fill_as_keeper, keep)
            self.saved_step = manifest.step
            log.debug(f"Saved {path}.")

    @contextlib.contextmanager
    def writing(self, what: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if self.is_keeper and self.is_replaced:  # Its successor has cleared its draft away.
                return
            raise CannotWrite(
                f"Cannot write {what} to {self.folder.path}: {error.strerror or error}. "
                "Earlier checkpoints are whole. Free some space, or resume with another --out."
            ) from error

    @property
    def is_replaced(self) -> bool:
        """A keeper that was frozen may wake to find another in its place."""
        keeper = self.me and Keeper.of(self.folder.path)
        return bool(self.me and keeper and keeper.node != self.me.node)

    @property
    def may_write(self) -> bool:
        return self.is_keeper and not self.is_replaced
