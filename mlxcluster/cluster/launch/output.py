"""A program's output, labelled by rank."""

import atexit
import contextlib
import io
import sys
import threading
import time
from typing import Any, TextIO

# How often a line that is being redrawn, such as a progress bar, is shown.
REDRAW_S = 5.0


def label_output(rank: int) -> None:
    """Prefix each line with the rank, until the process ends, so as to cover exit handlers too."""
    sys.stdout, sys.stderr = streams = _Labelled(sys.stdout, rank), _Labelled(sys.stderr, rank)
    for stream in streams:
        atexit.register(stream.finish_line)


class _Labelled(io.TextIOBase):
    """Whole lines only, so that those of several ranks do not run into each other."""

    def __init__(self, stream: TextIO, rank: int) -> None:
        self._stream, self._label, self._unfinished = stream, f"[{rank}] ", ""
        self._redrawn_at = time.monotonic()
        self._lock = threading.RLock()

    def write(self, text: str) -> int:
        with self._lock:
            *lines, rest = (self._unfinished + text).split("\n")
            self._unfinished = rest[max(0, rest.rfind("\r", 0, -1)) :]
            for line in lines:
                self._stream.write(self._label + line.rstrip("\r").rpartition("\r")[2] + "\n")
                self._stream.flush()
        return len(text)

    def flush(self) -> None:
        if "\r" in self._unfinished:
            if time.monotonic() - self._redrawn_at < REDRAW_S:
                return
            self._redrawn_at = time.monotonic()
        self.finish_line()

    def finish_line(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            self.write("\n" if self._unfinished else "")

    def fileno(self) -> int:
        return self._stream.fileno()

    def writable(self) -> bool:
        return True

    def __getattribute__(self, name: str) -> Any:
        """Delegate to the real stream what this class lacks, or its base leaves as None."""
        if name in ("encoding", "errors") or not (name.startswith("_") or hasattr(_Labelled, name)):
            return getattr(self._stream, name)
        return super().__getattribute__(name)
