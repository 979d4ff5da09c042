"""Disk space that a queue reserves as a file, and releases in steps once its disk is full.

SQLite needs space even to delete. Each kind of write may use the reserve only down to its own
level, so whatever has filled the disk, jobs can still end and `gc` can still free it.
"""

import contextlib
import os
import shutil
from pathlib import Path

from mlxcluster.errors import ClusterError

MOST_BYTES = 1 << 24
# The share of the reserve that each must leave.
NEW_JOBS, OUTPUT, BOOKKEEPING, CLEANING = 1.0, 0.75, 0.5, 0.0
HOW_TO_FREE = (
    "Free some room there. `mlxcluster gc --older-than 0` removes all finished jobs, with any "
    "outputs that you have not fetched."
)


class StoreFull(ClusterError):
    pass


class Reserve:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._full_bytes = min(MOST_BYTES, shutil.disk_usage(path.parent).total // 4)
        # What a transaction takes beside its data.
        self._slack_bytes = self._full_bytes // 16

    def make_room(self, size: int, level: float) -> bool:
        """Whether that much can now be written."""
        lacking, held = size + self._slack_bytes - self._free_bytes(), self._held_bytes()
        if held - lacking < level * self._full_bytes:
            return False
        if lacking > 0:
            os.truncate(self._path, held - lacking)
        return True

    def require(self, size: int, level: float) -> None:
        if not self.make_room(size, level):
            raise StoreFull(f"The queue's disk is full, at {self._path.parent}. {HOW_TO_FREE}")

    def give_up(self) -> None:
        self._path.unlink(missing_ok=True)

    def refill(self) -> None:
        spare = self._free_bytes() - 2 * self._slack_bytes
        if (lacking := min(self._full_bytes - self._held_bytes(), spare)) <= 0:
            return
        block = os.urandom(1 << 20)  # A disk that compresses would keep no room for zeros.
        with contextlib.suppress(OSError), self._path.open("ab") as file:
            for start in range(0, lacking, len(block)):
                file.write(block[: lacking - start])

    def _free_bytes(self) -> int:
        return shutil.disk_usage(self._path.parent).free

    def _held_bytes(self) -> int:
        return self._path.stat().st_size if self._path.exists() else 0
