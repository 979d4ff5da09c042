"""Writes a run's journals and checkpoints. Every rank has a recorder; only writers write."""

import collections
import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from mlxcluster.algorithms import Source
from mlxcluster.arrays import Backend, Host
from mlxcluster.arrays.streamed import LazyTensor, lazy_tensors, save_streamed
from mlxcluster.cluster.elastic.quorum import Term
from mlxcluster.errors import ClusterError, InputError
from mlxcluster.lm.moments import canonical_moments
from mlxcluster.optim import State
from mlxcluster.training import best
from mlxcluster.training.application import Record, Records, Summary, Workload
from mlxcluster.training.base_model import name_base
from mlxcluster.training.checkpoints import (
    BEST,
    MOMENTS_FILE,
    PINNED,
    Checkpoint,
    Manifest,
    link_latest,
    newest_whole_step,
    prune,
    saved_steps,
    write_checkpoint,
)
from mlxcluster.training.lease import WriterLease, lease_lock
from mlxcluster.training.run_folder import METRICS, ROLLOUTS, VALIDATION, RunFolder

log = logging.getLogger(__name__)

ANOTHER_RUN = Term("", 0)  # No membership succeeds it.


class Display(Protocol):
    def summary(self, summary: Summary) -> None: ...
    def start(self, step: int, total_steps: int) -> None: ...
    def phase(self, what: str) -> None: ...
    def metrics(self, line: Record) -> None: ...


class JournalEntry(NamedTuple):
    """The journal lines of one step, or of one validation."""

    line: Record
    records: Records


@dataclass(frozen=True)
class Commit:
    """All that the next step needs. A step either replaces it whole or leaves it alone."""

    step: int
    data_position: int
    state: State
    # The entries of the last round, in case the writer is lost before it has written them.
    last: Sequence[JournalEntry] = ()


class CannotWrite(ClusterError):
    pass


def restore(checkpoint: Checkpoint, workload: Workload, model: str | None, xp: Backend) -> Source:
    by_kind: dict[str, dict[str, LazyTensor]] = collections.defaultdict(dict)
    for key, tensor in lazy_tensors(checkpoint.path / MOMENTS_FILE).items():
        kind, _, name = key.partition("/")
        by_kind[kind][name] = tensor
    shapes = {name: tensor.shape for name, tensor in workload.tensors.items()}
    for kind, stored in by_kind.items():
        if any(shapes.get(name) != tensor.shape for name, tensor in stored.items()):
            by_kind[kind] = canonical_moments(checkpoint.path, stored, shapes, model, xp)

    def moment(kind: str, name: str) -> Host:
        if name not in by_kind[kind]:
            raise InputError(f"{checkpoint.path / MOMENTS_FILE} has no {name}. Restore the file.")
        return np.array(by_kind[kind][name].read(), order="C")

    moments = {kind: partial(moment, kind) for kind in sorted(by_kind)}
    return Source(workload.saved(checkpoint.path), moments, checkpoint.manifest.updates)


@dataclass
class Recorder:
    folder: RunFolder
    settings: dict[str, Any]
    fingerprints: dict[str, str]
    # The lease that this rank would take, if the job survives a lost rank.
    own_lease: WriterLease | None
    held: contextlib.ExitStack  # Until the run ends.
    saved_step: int | None = None
    # The base model's path on this machine, for adapters that name a copy or another machine's.
    base_model: Path | None = None
    is_writer: bool = False
    is_holder: bool = False  # Whether the folder gets checkpoints too.
    is_settled: bool = False  # The folder has had a writer in this run.
    # Checkpoints of a history that lost to another side's. They are pruned once there is a newer
    # one.
    superseded: set[int] = field(default_factory=set)

    def lease(self) -> Term | None:
        """The term of the folder's current writer."""
        found = WriterLease.of(self.folder.path)
        if found and self.own_lease and found.run == self.own_lease.run:
            return found.term
        # While this rank was frozen, the run may have ended and been resumed.
        return ANOTHER_RUN if found and self.is_settled else None

    def take_over(
        self, epoch: int, elsewhere: Sequence[str], may_succeed: Callable[[Term], bool]
    ) -> None:
        """Take the lease, which fences the previous writer."""
        assert self.own_lease
        folder = self.folder
        with self.writing("the settings"):
            with lease_lock(folder.path):
                if (before := self.lease()) and not may_succeed(before):
                    return
                replace(self.own_lease, epoch=epoch, elsewhere=elsewhere).write(folder.path)
            self.is_writer = True
            if not before or before.node != self.own_lease.node:
                folder.adopt(self.settings, self.held)
                self.saved_step, self.superseded = newest_whole_step(folder.path), set()

    def supersede(self, *, after: int) -> None:
        """Mark the checkpoints after that step as obsolete: the journals are now another side's."""
        # Journals that begin later, or were deleted, are no evidence against a checkpoint.
        if not (first := next(self.folder.read(METRICS), None)):
            return
        steps = saved_steps(self.folder.path).keys()
        self.superseded |= {step for step in steps if step > after and step >= first["step"]}
        if self.saved_step in self.superseded:
            self.saved_step = max(steps - self.superseded, default=None)
        if best.marked_step(self.folder) in self.superseded:
            with self.writing(BEST):
                (self.folder.path / BEST).unlink()

    @property
    def wants_checkpoints(self) -> bool:
        return self.is_holder or (self.is_writer and bool(self.superseded))

    def let_go(self) -> None:
        """Record that the run has ended, so that this folder does not count as left behind."""
        if self.own_lease and self.may_write:
            with contextlib.suppress(OSError):
                self.own_lease.write(self.folder.path)

    def write(self, entry: JournalEntry) -> None:
        line, journal = entry.line, ROLLOUTS if "loss" in entry.line else VALIDATION
        if self.may_write:
            with self.writing(f"the records of step {line['step']}"):
                if self.own_lease:
                    self.folder.lock_if_free(self.held)
                records = ({"step": line["step"], **r} for rs in entry.records for r in rs)
                self.folder.append(journal, records)
                self.folder.append(METRICS, [line])
        elif self.is_writer and self.lease() == ANOTHER_RUN:
            raise CannotWrite(f"Another run has taken {self.folder.path}, so this one ends here.")

    def end_journals_at(self, step: int, last: Sequence[JournalEntry]) -> None:
        """Make the journals end at the committed step. A lost writer may have left more or less."""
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

    def checkpoint(self, commit: Commit, workload: Workload, source: Source) -> None:
        """`source` is the commit's state, of which this rank may hold only a part."""
        shapes = {
            f"{kind}/{name}": tensor.shape
            for kind in source.moments
            for name, tensor in workload.tensors.items()
            if tensor.role == "trainable"
        }

        def moment(key: str) -> Host:
            kind, _, name = key.partition("/")
            return source.moments[kind](name)

        def fill(folder: Path) -> None:
            workload.save(source.tensor, folder)
            save_streamed(folder / MOMENTS_FILE, shapes, moment)

        facts = commit.step, commit.data_position, source.updates
        if commit.step != self.saved_step:
            self.save(Manifest(*facts, self.settings, self.fingerprints), fill)

    def save(self, manifest: Manifest, fill: Callable[[Path], None]) -> None:
        self._write_checkpoint(manifest, fill)
        self.drop_superseded()

    def drop_superseded(self) -> None:
        """Prune the superseded checkpoints. Call it once the winning history has one here."""
        with self.writing("the checkpoints"):
            for path in map(self.folder.checkpoint_path, self.superseded):
                if self.may_write and path.exists() and not (path / PINNED).exists():
                    prune(path)
        self.superseded.clear()

    def save_as_best(self, manifest: Manifest, fill: Callable[[Path], None]) -> None:
        """Save another folder's best checkpoint, which may be older than this one's newest."""
        newest = self.saved_step
        self._write_checkpoint(manifest, fill)
        if self.may_write:
            best.mark(self.folder, manifest.step)
            if newest is not None and newest > manifest.step:
                self.saved_step = newest
                link_latest(self.folder.checkpoint_path(newest))

    def _write_checkpoint(self, manifest: Manifest, fill: Callable[[Path], None]) -> None:
        def fill_as_writer(draft: Path) -> None:
            fill(draft)
            name_base(draft, self.base_model)
            if self.is_replaced:
                raise FileNotFoundError

        with self.writing(f"the checkpoint of step {manifest.step}"):
            keep = self.settings["keep_checkpoints"]
            path = write_checkpoint(self.folder.path, manifest, fill_as_writer, keep)
            self.saved_step = manifest.step
            self.superseded.discard(manifest.step)
            log.debug(f"Saved {path}.")

    @contextlib.contextmanager
    def writing(self, what: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if self.is_writer and self.is_replaced:  # The new writer has removed this one's draft.
                return
            raise CannotWrite(
                f"Cannot write {what} to {self.folder.path}: {error.strerror or error}. "
                "Earlier checkpoints are whole. Free some space, or resume with another --out."
            ) from error

    @property
    def is_replaced(self) -> bool:
        """Whether another node has taken the lease, as it may while this one is frozen."""
        lease = self.own_lease and self.lease()
        return bool(self.own_lease and lease and lease.node != self.own_lease.node)

    @property
    def may_write(self) -> bool:
        return self.is_writer and not self.is_replaced
