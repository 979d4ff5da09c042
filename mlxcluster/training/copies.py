"""A run's folders on its several machines: which rank writes each, and keeping them alike.

Ranks that share a disk share a folder, whose keeper is the first of them. All folders get the
journals. Two get the checkpoints, as does the one that the run started in.
"""

import contextlib
import hashlib
import socket
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import BinaryIO

from mlxcluster.cluster.nearby.shipping import inside
from mlxcluster.cluster.survival.quorum import View
from mlxcluster.collectives import Group
from mlxcluster.training.checkpoints import Manifest, find_checkpoint, listed_files
from mlxcluster.training.keeper import Keeper
from mlxcluster.training.recorder import Recorder
from mlxcluster.training.run_folder import JOURNALS
from mlxcluster.transport.mail import Letter

SAFE_COPIES = 2
PIECE_BYTES = 1 << 23
# Two journals that agree in length and in this much of their end are taken to be the same.
TAIL_BYTES = 1 << 12


@dataclass(frozen=True)
class Copies:
    group: Group
    recorder: Recorder
    keeper_of: Sequence[int]  # By rank.
    holders: Sequence[int]  # The keepers that get checkpoints.
    view: View | None = None

    @staticmethod
    def of_the_leader(group: Group, recorder: Recorder) -> "Copies":
        """For a job that ends with any of its ranks."""
        recorder.is_keeper = recorder.is_holder = group.rank == 0
        return Copies(group, recorder, [0] * group.size, [0])

    @staticmethod
    def elect(group: Group, recorder: Recorder, view: View, *, is_origin: bool) -> "Copies":
        """Paths and host names do not tell what is shared, so each rank leaves a mark to look for.

        Its name is new for each group, since a network file system remembers what it did not find.
        """
        path = recorder.folder.path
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
        keeper_of = [first for first, _, _ in found]
        keepers = sorted(set(keeper_of))
        holders = [k for k in keepers if k in keepers[:SAFE_COPIES] or found[k][1]]
        recorder.is_keeper, recorder.is_holder = False, group.rank in holders
        if group.rank in keepers:
            recorder.take_over(view.epoch, [found[k][2] for k in keepers if k != group.rank])
        return Copies(group, recorder, keeper_of, holders, view)

    @property
    def are_several(self) -> bool:
        return len(self.holders) > 1

    def stand_in_for(self, lost: str | None) -> bool:
        """Take the folder over, if that node was its keeper and this rank is next in line."""
        keeper, found = self.keeper_of[self.group.rank], Keeper.of(self.recorder.folder.path)
        sharers = [rank for rank, theirs in enumerate(self.keeper_of) if theirs == keeper]
        # A later signature is that of a group which has gone on without this rank.
        is_vacant = self.view and found and (found.node, found.epoch) == (lost, self.view.epoch)
        if found and is_vacant and sharers[1:2] == [self.group.rank]:
            self.recorder.take_over(found.epoch, found.elsewhere)
            return True
        return False

    def saved_steps(self) -> list[int]:
        """Each keeper's newest checkpoint, by rank, or -1."""
        step = self.recorder.saved_step if self.recorder.is_keeper else None
        return self.group.gather_json(-1 if step is None else step)

    def align_journals(self, source: int) -> None:
        """With those of that keeper. A folder that was away gets only the lines that it lacks."""
        if not self.are_several:
            return
        group, paths = self.group, [self.recorder.folder.path / name for name in JOURNALS]
        is_copy = self.recorder.is_keeper and group.rank != source
        ends = group.gather_json([_end_of(path) for path in paths] if is_copy else None)
        for rank, theirs in enumerate(ends):
            for path, (size, digest) in zip(paths, theirs or (), strict=False):
                if group.rank == source:
                    self._send(path, [rank], size if _end_of(path, size) == [size, digest] else 0)
                elif group.rank == rank:
                    self._receive(path, source)

    def spread_checkpoint(self) -> None:
        """Send the newest to the holders that lack it."""
        if not self.are_several:
            return
        group, recorder, steps = self.group, self.recorder, self.saved_steps()
        source = steps.index(newest := max(steps))
        lacking = [rank for rank in self.holders if steps[rank] < newest]
        if group.rank == source and lacking:
            folder = recorder.folder.checkpoint_path(newest)
            names = listed_files(folder)
            self._post(Letter([asdict(find_checkpoint(folder).manifest), names], ()), lacking)
            for name in names:
                self._send(folder / name, lacking)
        elif group.rank in lacking:
            manifest, names = group.collect(source, "files", None).about

            def fill(folder: Path) -> None:
                for name in names:
                    inside(folder, name).parent.mkdir(parents=True, exist_ok=True)
                    self._receive(folder / name, source)

            recorder.save(Manifest(**manifest | {"settings": recorder.settings}), fill)

    def _send(self, path: Path, ranks: Sequence[int], start: int = 0) -> None:
        self._post(Letter(start if path.exists() else None, ()), ranks)
        if path.exists():
            with path.open("rb") as file:
                file.seek(start)
                while piece := file.read(PIECE_BYTES):
                    self._post(Letter(None, [piece]), ranks)
            self._post(Letter(None, ()), ranks)

    def _receive(self, path: Path, source: int) -> None:
        with self.recorder.writing(path.name):
            if (start := self.group.collect(source, "files", None).about) is None:
                path.unlink(missing_ok=True)
                return
            with path.open("ab") as file:
                file.truncate(start)
                while parts := self.group.collect(source, "files", None).parts:
                    file.write(parts[0])

    def _post(self, letter: Letter, ranks: Sequence[int]) -> None:
        self.group.post(letter, ranks, "files", "the copying of the run folder")


def _end_of(path: Path, size: int | None = None) -> list[int | str]:
    """A file's length and a hash of its end, as it is or as it was at that size."""

    def tail(file: BinaryIO, size: int) -> bytes:
        file.seek(start := max(0, size - TAIL_BYTES))
        return file.read(size - start)

    if not path.exists():
        return [0, ""]
    size = path.stat().st_size if size is None else size
    with path.open("rb") as file:
        return [size, hashlib.sha256(tail(file, size)).hexdigest()]
