"""Safe writes among a user's files. We remove or overwrite only what we made.

A temporary file, or draft, has a unique name that includes its host and process, so that what a
killed process left can be cleaned up. No file is ever hard-linked: a write through one name would
change the other.
"""

import contextlib
import itertools
import json
import os
import re
import secrets
import shutil
import socket
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import reflink_copy

_DRAFT = re.compile(r"\.mlxcluster-(?P<kind>[a-z]+)-(?P<host>[0-9a-f]{8})-(?P<pid>\d+)-[0-9a-f]{8}")
# What the Finder and Explorer leave in any folder that they show.
_LITTER = re.compile(r"\.DS_Store|\._.+|Thumbs\.db|desktop\.ini")


def clone(source: Path, target: Path) -> None:
    """A copy-on-write clone on APFS, Btrfs, XFS and ReFS, and a plain copy elsewhere."""
    try:
        reflink_copy.reflink(source, target)
    except FileExistsError:
        raise
    except OSError:  # The library's own fallback would stop all threads, heartbeats included.
        with replacing(target) as draft:
            shutil.copy(source, draft)


@contextlib.contextmanager
def draft_in(folder: Path, kind: str = "draft") -> Iterator[Path]:
    """An unused hidden path. Whatever is still there at the end is removed."""
    draft = folder / f".mlxcluster-{kind}-{_host()}-{os.getpid()}-{secrets.token_hex(4)}"
    try:
        yield draft
    finally:
        _remove(draft)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which then atomically replaces `path`."""
    with draft_in(path.parent) as draft:
        yield draft
        draft.replace(path)


def write_json(path: Path, value: object, **layout: Any) -> None:
    """Write JSON atomically. `layout` is passed to `json.dumps`."""
    with replacing(path) as draft:
        draft.write_text(json.dumps(value, **layout), encoding="utf-8")


def is_draft(path: Path) -> bool:
    return bool(_DRAFT.fullmatch(path.name))


def clear_drafts(folder: Path, *, and_all_of: str | None = None) -> None:
    """Remove the drafts of this machine's dead processes, and all those of one kind."""
    for path in folder.glob(".mlxcluster-*"):
        if found := _DRAFT.fullmatch(path.name):
            is_dead = found["host"] == _host() and not psutil.pid_exists(int(found["pid"]))
            if is_dead or found["kind"] == and_all_of:
                _remove(path)


def names_in(folder: Path) -> set[str]:
    """The files and links at any depth, without a file manager's litter."""
    found = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return {x.relative_to(folder).as_posix() for x in found if not _LITTER.fullmatch(x.name)}


def numbered(path: Path) -> Iterator[Path]:
    """curves.png, curves-2.png, curves-3.png and so on."""
    return map(path.with_stem, numbered_names(path.stem))


def numbered_names(name: str) -> Iterator[str]:
    """run, run-2, run-3 and so on."""
    yield name
    yield from (f"{name}-{number}" for number in itertools.count(2))


def unused_path(folder: Path) -> Path:
    """That of the folder, or of the first of its numbered siblings, which does not exist."""
    return next(path for path in map(Path, numbered_names(str(folder))) if not path.exists())


def set_aside(path: Path, why: str) -> Path:
    """Rename what is in the way: report.txt becomes report.WHY.txt."""
    names = numbered(path.with_name(f"{path.stem}.{why}{path.suffix}"))
    return path.rename(next(name for name in names if not os.path.lexists(name)))


def has_content(path: Path) -> bool:
    """Whether writing there would lose something. An empty file has nothing to lose."""
    return path.is_symlink() or path.is_dir() or (path.exists() and path.stat().st_size > 0)


def flush(path: Path) -> None:
    """fsync a file or a folder."""
    if path.is_dir() and sys.platform == "win32":
        return
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with contextlib.suppress(OSError):
            path.unlink()


def _host() -> str:
    return f"{zlib.crc32(socket.gethostname().encode()):08x}"
