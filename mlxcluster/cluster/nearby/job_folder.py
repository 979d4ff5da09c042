"""A node's folder for one job, under the state folder's `runs/`.

    work/, inputs/   the files that it was sent
    nodes            the ids under which this machine has taken part (survival/fleet.py)
    run/             its copy of a training run's folder
    origin           instead of that, on the first node: the path of the run folder

It outlasts the job only if it holds results, or a way back into a run that goes on.
"""

import contextlib
import itertools
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import filelock

from mlxcluster.cluster import keys
from mlxcluster.errors import ClusterError

RUN, ORIGIN = "run", "origin"


@dataclass
class JobFolder:
    path: Path
    has_results: bool = False


@contextlib.contextmanager
def holding(run_id: str) -> Iterator[JobFolder]:
    """The same folder each time, unless another node on this machine holds it."""
    if not re.fullmatch(r"[0-9a-f]{12}", run_id):
        raise ClusterError(f"{run_id!r} is not the id of a run.")
    (root := keys.home().absolute() / "runs").mkdir(mode=0o700, parents=True, exist_ok=True)
    for name in itertools.chain([run_id], (f"{run_id}-{n}" for n in itertools.count(2))):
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
            shutil.rmtree(path, ignore_errors=True)
