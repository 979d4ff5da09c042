"""Temporary files that hold a data set, so that memory holds only the rows in use.

They have no name, so the system frees them however the process ends.
"""

import tempfile
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from mlxcluster.arrays import Host
from mlxcluster.errors import InputError

BLOCK_RECORDS = 1 << 15


class Spill:
    """An append-only file of bytes, with random reads."""

    def __init__(self) -> None:
        self.size_bytes = 0
        self._lock = threading.Lock()
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - It lives with the data.
        weakref.finalize(self, self._file.close)

    def append(self, content: Any) -> None:
        rest = memoryview(content).cast("B")
        with self._lock:
            self._file.seek(self.size_bytes)
            while rest:
                written = self._write(rest)
                self.size_bytes += written
                rest = rest[written:]

    def read(self, start: int, end: int) -> bytes:
        with self._lock:
            self._file.seek(start)
            return self._file.read(end - start)

    def _write(self, content: memoryview) -> int:
        try:
            return self._file.write(content)
        except OSError as error:
            raise InputError(
                f"The data does not fit in {tempfile.gettempdir()} ({error.strerror}). "
                "Free some space, or set TMPDIR to a folder on a larger disk."
            ) from error


class Records:
    """An array of structured records that grows at its end."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self._dtype, self._spill = dtype, Spill()

    def __len__(self) -> int:
        return self._spill.size_bytes // self._dtype.itemsize

    def __getitem__(self, row: int) -> Any:
        size = self._dtype.itemsize
        return np.frombuffer(self._spill.read(row * size, (row + 1) * size), self._dtype)[0]

    def append(self, records: Host) -> None:
        self._spill.append(records.tobytes())

    def blocks(self) -> Iterator[Host]:
        for number in range(-(-len(self) // BLOCK_RECORDS)):
            yield self._block(number)

    def gather(self, rows: Host) -> Iterator[Host]:
        """The records at `rows`, in that order, a part at a time."""
        for start in range(0, len(rows), BLOCK_RECORDS):
            blocks, within = np.divmod(rows[start : start + BLOCK_RECORDS], BLOCK_RECORDS)
            part = np.empty(len(blocks), self._dtype)
            for number in np.unique(blocks):
                here = blocks == number
                part[here] = self._block(int(number))[within[here]]
            yield part

    def _block(self, number: int) -> Host:
        size = BLOCK_RECORDS * self._dtype.itemsize
        return np.frombuffer(self._spill.read(number * size, (number + 1) * size), self._dtype)
