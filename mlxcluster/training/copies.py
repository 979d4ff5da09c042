"""Replication of the run folder across machines, and the election of each folder's writer.

Ranks that share a disk share a folder, whose writer is the lowest of them. All folders get the
journals. Two get the checkpoints, as does the one that the run started in.
"""

import contextlib
import socket
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TypeAlias

from mlxcluster.cluster.elastic.fleet import Fleet
from mlxcluster.cluster.elastic.quorum import View
from mlxcluster.cluster.shipping.transfer import inside
from mlxcluster.collectives import Group
from mlxcluster.training import best, journals, transfer
from mlxcluster.training.checkpoints import Manifest, find_checkpoint, listed_files
from mlxcluster.training.lease import WriterLease
from mlxcluster.training.recorder import Recorder
from mlxcluster.training.run_folder import METRICS

SAFE_COPIES = 2

Save: TypeAlias = Callable[[Manifest, Callable[[Path], None]], None]


@dataclass(frozen=True)
class Copies:
    group: Group
    recorder: Recorder
    writer_of: Sequence[int]  # By rank.
    holders: Sequence[int]  # The writers that get checkpoints.
    view: View | None = None

    @staticmethod
    def of_the_leader(group: Group, recorder: Recorder) -> "Copies":
        """A single folder, written by rank 0, for a job that does not survive a lost rank."""
        recorder.is_writer = recorder.is_holder = group.rank == 0
        return Copies(group, recorder, [0] * group.size, [0])

    @staticmethod
    def elect(fleet: Fleet, recorder: Recorder, *, is_origin: bool) -> "Copies":
        """Elect the writers. Ranks find out which of them share a disk through marker files.

        Paths and host names would not tell. Markers have new names in each group, since a network
        file system caches failed lookups.
        """
        group, view, path = fleet.group, fleet.view, recorder.folder.path
        marks = [path / f".seen-{view.epoch}-{node}" for node in view.nodes[: group.rank + 1]]
        try:
            with recorder.writing("a file"):
                path.mkdir(parents=True, exist_ok=True)
                marks[-1].touch()
            group.barrier()
            first = next(rank for rank, mark in enumerate(marks) if mark.exists())
            where = f"{socket.gethostname()}:{path.absolute()}"
            found = group.gather_json([first, is_origin, where])
        finally:
            with contextlib.suppress(OSError):
                marks[-1].unlink()
        writer_of = [first for first, _, _ in found]
        writers = sorted(set(writer_of))
        holders = [k for k in writers if k in writers[:SAFE_COPIES] or found[k][1]]
        recorder.is_writer, recorder.is_holder = False, group.rank in holders
        if group.rank in writers:
            known = [where for _, _, where in found]
            # The missing nodes may continue too.
            if fleet.missing and (before := WriterLease.of(path)):
                known += before.elsewhere
            ours = [where for first, _, where in found if first == group.rank]
            elsewhere = [x for x in dict.fromkeys(known) if x not in ours]
            recorder.take_over(view.epoch, elsewhere, fleet.succeeds)
        if not all(group.gather_json(recorder.is_writer or group.rank not in writers)):
            fleet.restart()  # Another side has just taken a folder.
        recorder.is_settled = True
        return Copies(group, recorder, writer_of, holders, view)

    @property
    def are_several(self) -> bool:
        return len(self.holders) > 1

    def stand_in_for(self, lost: str | None) -> bool:
        """Take over the lease, if the lost node was the writer and this rank is next in line."""
        writer, found = self.writer_of[self.group.rank], WriterLease.of(self.recorder.folder.path)
        sharers = [rank for rank, theirs in enumerate(self.writer_of) if theirs == writer]
        # A lease of a later epoch belongs to a group that continued without this rank.
        is_vacant = self.view and found and (found.node, found.epoch) == (lost, self.view.epoch)
        if found and is_vacant and sharers[1:2] == [self.group.rank]:
            self.recorder.take_over(found.epoch, found.elsewhere, lambda x: x == found.term)
            return self.recorder.is_writer
        return False

    def saved_steps(self) -> list[int]:
        """Each writer's newest checkpoint, by rank, or -1."""
        step = self.recorder.saved_step if self.recorder.is_writer else None
        return self.group.gather_json(-1 if step is None else step)

    def journal_steps(self) -> list[int]:
        """The last step in each rank's journals, by rank."""
        line = self.recorder.folder.last(METRICS) if self.recorder.is_writer else None
        steps = self.group.gather_json(line["step"] if line else 0)
        return [steps[writer] for writer in self.writer_of]

    def align_journals(self, source: int) -> None:
        """Make all journals equal to those of `source`, sending only the lines that differ."""
        group, recorder = self.group, self.recorder
        if group.rank == source:
            for rank in sorted({*self.writer_of} - {source}):
                journals.give(group, recorder.folder, rank)
        elif recorder.is_writer:
            with recorder.writing("the journals"):
                fork = journals.take(group, recorder.folder, source)
            if fork is not None:
                recorder.supersede(after=fork)

    def spread_checkpoint(self, *, to_all: bool = False) -> None:
        """Send the newest checkpoint to the holders that lack it, or to all writers."""
        if not self.are_several:
            return
        recorder, steps = self.recorder, self.saved_steps()
        wants = self.group.gather_json(recorder.is_writer if to_all else recorder.wants_checkpoints)
        source = steps.index(newest := max(steps))
        lacking = [rank for rank, step in enumerate(steps) if wants[rank] and step < newest]
        self._copy_checkpoint(newest, source, lacking, recorder.save)

    def spread_best(self) -> None:
        """Send the best checkpoint of any folder to the holders. The journals must be aligned."""
        group, recorder = self.group, self.recorder
        mine = best.marked_step(recorder.folder) if recorder.is_writer else None
        found = group.gather_json(
            mine is not None and [best.merit_at(recorder.folder, mine), -mine]
        )
        if not (winner := max(filter(None, found), default=None)):
            return
        step, lacking = -winner[1], [rank for rank in self.holders if found[rank] != winner]
        self._copy_checkpoint(step, found.index(winner), lacking, recorder.save_as_best)

    def _copy_checkpoint(self, step: int, source: int, ranks: Sequence[int], save: Save) -> None:
        group, recorder = self.group, self.recorder
        if group.rank == source and ranks:
            folder = recorder.folder.checkpoint_path(step)
            names = listed_files(folder)
            transfer.tell(group, ranks, [asdict(find_checkpoint(folder).manifest), names])
            for name in names:
                transfer.send(group, ranks, folder / name)
        elif group.rank in ranks:
            manifest, names = transfer.hear(group, source)

            def fill(folder: Path) -> None:
                for path in (inside(folder, name) for name in names):
                    path.parent.mkdir(parents=True, exist_ok=True)
                    with path.open("wb") as file:
                        transfer.receive(group, source, file)

            save(Manifest(**manifest | {"settings": recorder.settings}), fill)
