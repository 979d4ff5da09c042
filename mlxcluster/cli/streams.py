"""Standard streams that outlive their terminal or pipe, and then write to a file."""

import contextlib
import errno
import io
import os
import re
import sys
import time
from pathlib import Path
from typing import Any

from mlxcluster.cluster import telemetry
from mlxcluster.cluster.keys import home

_ESCAPES = re.compile(rb"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\a\x1b]*(\a|\x1b\\))")
_RANK_LABEL = re.compile(r"^\[\d+\] ")
MAX_LINE_BYTES = 1 << 16


def log_file(stem: str) -> Path:
    """A log file's path. It is created private, since it may show a pairing code."""
    path = home().absolute() / "logs" / f"{stem}.log"
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.touch(0o600)
    return path


def redirect_to_log(descriptor: int) -> None:
    """Point the descriptor at the log file of this process group, which a command's ranks share."""
    group = os.getpgrp() if hasattr(os, "getpgrp") else os.getpid()
    try:
        target = log_file(time.strftime(f"%Y%m%d-{group}")).open("ab")
    except OSError:
        target = Path(os.devnull).open("ab")  # noqa: SIM115
    with target:
        os.dup2(target.fileno(), descriptor)


def write_all(descriptor: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:  # Another program left the terminal non-blocking.
            time.sleep(0.01)


def without_escapes(line: bytes) -> bytes:
    return _ESCAPES.sub(b"", line).replace(b"\r", b"")


class Lines:
    """Splits output into lines. Of a redrawn line, such as a progress bar, the last form stays."""

    def __init__(self) -> None:
        self.unfinished = b""

    def feed(self, data: bytes) -> list[bytes]:
        *lines, rest = (
            line[max(0, line.rstrip(b"\r").rfind(b"\r")) :][:MAX_LINE_BYTES]
            for line in (self.unfinished + data).split(b"\n")
        )
        self.unfinished = rest
        return [line + b"\n" for line in lines]


class _Lasting(io.FileIO):
    def __init__(self, descriptor: int, to_dashboard: bool) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self._lines = Lines() if to_dashboard else None

    def write(self, data: Any) -> int:
        data = bytes(data)
        try:
            write_all(self.fileno(), data)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO, errno.ENXIO, errno.EINVAL):
                raise
            redirect_to_log(self.fileno())
            with contextlib.suppress(OSError):
                write_all(self.fileno(), data)
        for line in self._lines.feed(data) if self._lines else ():
            telemetry.log(_RANK_LABEL.sub("", without_escapes(line).decode(errors="replace")))
        return len(data)


def make_lasting(*, to_dashboard: bool) -> None:
    """With `to_dashboard`, what this process prints is also among its node's logs there."""
    for name, descriptor in (("stdout", 1), ("stderr", 2)):
        old = getattr(sys, name)
        # A Windows console takes UTF-16 through a stream of its own.
        if old and old is getattr(sys, f"__{name}__") and (os.name == "posix" or not old.isatty()):
            old.flush()
            raw = _Lasting(descriptor, to_dashboard)
            raw.name = f"<{name}>"
            new = io.TextIOWrapper(raw, old.encoding, old.errors, None, True, old.write_through)
            setattr(sys, name, new)
