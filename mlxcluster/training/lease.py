"""The writer lease, a run folder's `.keeper` file: which node may write there.

A stale writer is fenced by it: a node that wakes from a freeze finds another's lease, and writes
nothing. The file also lists the run's folders on other machines.
"""

import contextlib
import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import filelock

from mlxcluster import disk
from mlxcluster.cluster.elastic.quorum import Term
from mlxcluster.errors import warn_once

log = logging.getLogger(__name__)

FORMAT = 1
NAME, LOCK, LEASE_LOCK = ".keeper", ".lock", ".keeper.lock"
LEASE_LOCK_S = 10.0


@dataclass(frozen=True)
class WriterLease:
    run: str
    node: str
    epoch: int = 0  # Of the group that elected the writer.
    # The run's other folders, as HOST:PATH. Empty once the run has ended.
    elsewhere: Sequence[str] = ()

    @staticmethod
    def of(folder: Path) -> "WriterLease | None":
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            found = json.loads((folder / NAME).read_bytes())
            return WriterLease(
                found["run"], found["node"], found["epoch"], [*map(str, found["elsewhere"])]
            )
        return None

    @property
    def term(self) -> Term:
        return Term(self.node, self.epoch)

    def write(self, folder: Path) -> None:
        disk.write_json(folder / NAME, {"format": FORMAT, **asdict(self)})


@contextlib.contextmanager
def lease_lock(folder: Path) -> Iterator[None]:
    """Serializes takeovers, so that the second of two sides sees the first's lease.

    A node that froze while holding the lock is waited for only until a timeout.
    """
    with contextlib.ExitStack() as held:
        with contextlib.suppress(filelock.Timeout):
            held.enter_context(filelock.FileLock(folder / LEASE_LOCK, timeout=LEASE_LOCK_S))
        yield


def is_being_written(folder: Path) -> bool:
    try:
        filelock.FileLock(folder / LOCK, timeout=0).acquire().lock.release()
    except filelock.Timeout:
        return True
    except OSError:
        pass
    return False


def warn_if_left_behind(folder: Path) -> None:
    if not (found := WriterLease.of(folder)) or not found.elsewhere or is_being_written(folder):
        return
    warn_once(
        log,
        f"{folder} was left behind: its node dropped out, and the run may have gone on in "
        f"{' or '.join(found.elsewhere)}. While it does, `mlxcluster join` brings this folder up "
        "to date.",
    )
