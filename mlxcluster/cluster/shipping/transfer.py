"""Transferring a file bundle. The receiver caches files by hash and asks only for the rest."""

import contextlib
import hashlib
import importlib.util
import re
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PureWindowsPath
from typing import Any

from mlxcluster import disk
from mlxcluster.arrays.files import sha256_of
from mlxcluster.cluster import keys
from mlxcluster.errors import ClusterError
from mlxcluster.transport.frames import FrameError
from mlxcluster.transport.link import Link

PIECE_BYTES = 1 << 20
MAX_MESSAGE_BYTES = 1 << 24
TIMEOUT_S = 120.0
# A disk commits the files that are flushed at the same time together.
FLUSHERS = 32
_HASH = re.compile(r"[0-9a-f]{64}")


class CannotStore(ClusterError):
    """Writing to the disk failed. The connection is still usable."""


def serve(link: Link, files: Mapping[str, Path], timeout_s: float = TIMEOUT_S) -> dict[str, Any]:
    """The sending side of `unpack`. Returns the first message that asks for no file."""
    while "want" in (message := link.receive_object(MAX_MESSAGE_BYTES, timeout_s)):
        if (file := files.get(str(message["want"]))) is None:
            raise FrameError("asked for a file that is not the job's")
        send_file(link, file)
    return message


def send_file(link: Link, path: Path) -> None:
    with path.open("rb") as file:
        while piece := file.read(PIECE_BYTES):
            link.send(piece, TIMEOUT_S)
    link.send(b"", TIMEOUT_S)


def pass_on(source: Link, place: str, to: Link) -> None:
    """Answer a request for a file by asking another machine for it."""
    source.send_object({"want": place}, TIMEOUT_S)
    while piece := source.receive(PIECE_BYTES, TIMEOUT_S)[1]:
        to.send(piece, TIMEOUT_S)
    to.send(b"", TIMEOUT_S)


def missing_packages(listing: Mapping[str, Any]) -> list[str]:
    return [name for name in listing["packages"] if not importlib.util.find_spec(name)]


def unpack(
    link: Link, listing: Mapping[str, Any], folder: Path, say: Callable[[str], None]
) -> None:
    """Lay the files out in `folder`, after fetching those that the cache lacks."""
    cache, files = cache_folder(), listing["files"]
    check(listing, folder)
    with writing(cache):
        cache.mkdir(mode=0o700, parents=True, exist_ok=True)
    lacking = {
        digest: (place, size)
        for place, (digest, size) in files.items()
        if not is_intact(cache / digest, digest)
    }
    check_room(cache, total := sum(size for _, size in lacking.values()))
    if lacking:
        say(f"Fetching {len(lacking)} of {len(files)} files, {total / 1e6:.1f} MB.")
    try:
        for digest, (place, size) in lacking.items():
            fetch_file(link, place, digest, size, cache / digest)
        for place, (digest, _) in files.items():
            lay_out(cache / digest, folder / place, is_runnable=place in listing["runnable"])
    except CannotStore:  # A job that does not fit must not leave the disk full.
        for digest in lacking:
            (cache / digest).unlink(missing_ok=True)
        raise


def download(link: Link, listing: Mapping[str, Any], folder: Path) -> None:
    """As `unpack`, but bypassing the cache and with fsync, since the sender may delete its copy."""
    check(listing, folder)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    check_room(folder, sum(dict(listing["files"].values()).values()))
    first_with: dict[str, str] = {}
    for place, (digest, size) in listing["files"].items():
        if (first := first_with.setdefault(digest, place)) == place:
            fetch_file(link, place, digest, size, folder / place)
        else:
            lay_out(folder / first, folder / place)
    with writing(folder), ThreadPoolExecutor(FLUSHERS) as pool:
        for place in listing["files"].keys() & listing["runnable"]:
            (folder / place).chmod(0o700)
        list(pool.map(disk.flush, (folder / place for place in listing["files"])))


def check(listing: Mapping[str, Any], folder: Path) -> None:
    for place, (digest, _) in listing["files"].items():
        inside(folder, place)
        if not _HASH.fullmatch(digest):
            raise ClusterError(f"{place!r} was given a malformed hash.")


def is_intact(path: Path, digest: str) -> bool:
    return path.is_file() and sha256_of(path) == digest


def check_room(folder: Path, size: int) -> None:
    if size > shutil.disk_usage(folder).free:
        raise CannotStore(f"{_shown(folder)} has no room for {size / 1e6:.1f} MB of files.")


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Raise disk errors as `CannotStore`, since connection errors are retried."""
    try:
        yield
    except OSError as error:
        raise CannotStore(f"Cannot write {_shown(path)}: {error.strerror or error}.") from error


def sweep_cache(older_than_s: float, *, dry_run: bool = False) -> int:
    """Returns the bytes freed. A partial download is kept for a day."""
    freed = 0
    for file in cache_folder().glob("*"):
        is_whole = bool(_HASH.fullmatch(file.name))
        if is_whole or disk.is_draft(file) or _HASH.fullmatch(file.stem):
            with contextlib.suppress(OSError):
                facts = file.stat()
                if time.time() - facts.st_mtime >= max(older_than_s, 0 if is_whole else 86400):
                    if not dry_run:
                        file.unlink()
                    freed += facts.st_size * (facts.st_nlink == 1)
    return freed


def cached(listing: Mapping[str, Any]) -> dict[str, Path]:
    """The cached copies of a listing's files, for serving to other nodes."""
    return {place: cache_folder() / digest for place, (digest, _) in listing["files"].items()}


def cache_folder() -> Path:
    return keys.home() / "cache"


def inside(folder: Path, place: str) -> Path:
    """`folder / place`, unless that escapes. Windows' path rules cover both kinds of slash."""
    if (path := PureWindowsPath(place)).anchor or ".." in path.parts or not path.parts:
        raise ClusterError(f"Refused {place!r}, which is outside the job's folder.")
    return folder / place


def lay_out(source: Path, target: Path, *, is_runnable: bool = False) -> None:
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        with disk.replacing(target) as draft:  # There may be one from when this node last joined.
            disk.clone(source, draft)
            if is_runnable:
                draft.chmod(0o700)


def fetch_file(
    link: Link,
    place: str,
    digest: str,
    size: int,
    path: Path,
    advance: Callable[[int, int], None] = lambda done, total: None,
) -> None:
    link.send_object({"want": place}, TIMEOUT_S)
    pieces = _pieces(link, place, digest, size)
    try:
        with disk.draft_in(path.parent) as draft:
            with writing(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                draft.touch()
            for piece in pieces:
                with writing(path), draft.open("ab") as file:
                    file.write(piece)
                    advance(file.tell(), size)
            with writing(path):
                draft.replace(path)
    except CannotStore:
        for _ in pieces:  # The sender reads again only once it has sent them all.
            pass
        raise


def _pieces(link: Link, place: str, digest: str, size: int) -> Iterator[memoryview]:
    found = hashlib.sha256()
    while (piece := link.receive(PIECE_BYTES, TIMEOUT_S)[1]) and (size := size - len(piece)) >= 0:
        found.update(piece)
        yield piece
    if piece or found.hexdigest() != digest:
        raise ClusterError(f"{Path(place).name} changed after the job started. Start it again.")


def _shown(path: Path) -> Path:
    """The path for a message, without temporary folders."""
    return Path(*(part for part in path.parts if not disk.is_draft(Path(part))))
