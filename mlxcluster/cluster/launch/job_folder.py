"""A node's folder for one job, under the state folder's `runs/`.

    work/, inputs/   the files that it was sent
    nodes            the node ids that this machine has had (elastic/fleet.py)
    run/             its copy of a training run's folder
    origin           instead of that, on the first node: the path of the run folder
    originals.json   on the first node: the files that others fetch on demand (holders.py)

It is kept after the job if it holds results, or is needed to rejoin a run that continues. Otherwise
only what the job's own code wrote there is kept.
"""

import contextlib
import logging
import re
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import filelock

from mlxcluster import disk
from mlxcluster.cluster import keys
from mlxcluster.errors import ClusterError

log = logging.getLogger(__name__)

RUN, ORIGIN = "run", "origin"


@dataclass
class JobFolder:
    path: Path
    has_results: bool = False
    _sent: set[tuple[Path, int, int]] = field(default_factory=set)
    _sent_later: set[Path] = field(default_factory=set)

    @contextlib.contextmanager
    def receiving(self, later: Iterable[str] = ()) -> Iterator[None]:
        """Files that appear in this context were sent, and may be removed while they are
        unchanged. So may those that are fetched `later`."""
        before, self._sent_later = self._files(), {self.path / place for place in later}
        try:
            yield
        finally:
            self._sent = self._files() - before

    def clear(self) -> None:
        written = {x for x in self._files() - self._sent if x[0] not in self._sent_later}
        if not written:
            shutil.rmtree(self.path, ignore_errors=True)
            return
        for file, _, _ in self._files() - written:
            with contextlib.suppress(OSError):
                file.unlink()
        log.info(f"What the job wrote on this node is kept in {self.path}.")

    def _files(self) -> set[tuple[Path, int, int]]:
        """Each file with its size and modification time."""
        found = set()
        for name in disk.names_in(self.path):
            if name.startswith(("work/", "inputs/")) and "/__pycache__/" not in name:
                with contextlib.suppress(FileNotFoundError):
                    facts = (self.path / name).lstat()
                    found.add((self.path / name, facts.st_size, facts.st_mtime_ns))
        return found


@contextlib.contextmanager
def holding(run_id: str) -> Iterator[JobFolder]:
    """Lock the run's folder, or a numbered sibling if another node on this machine has it."""
    if not re.fullmatch(r"[0-9a-f]{12}", run_id):
        raise ClusterError(f"{run_id!r} is not the id of a run.")
    (root := keys.home().absolute() / "runs").mkdir(mode=0o700, parents=True, exist_ok=True)
    for name in disk.numbered_names(run_id):
        (path := root / name).mkdir(exist_ok=True)
        with contextlib.suppress(filelock.Timeout):
            (lock := filelock.FileLock(path / ".lock", timeout=0)).acquire()
            break
    folder, ended_well = JobFolder(path), False
    try:
        yield folder
        ended_well = True
    finally:
        lock.release()
        may_return = not ended_well and (path / ORIGIN).exists()
        if not (folder.has_results or may_return or (path / RUN).exists()):
            folder.clear()
