"""Sending a parcel's files to a joiner, which keeps them by hash and asks only for the rest."""

import hashlib
import importlib.util
import os
import re
import secrets
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from mlxcluster.arrays.files import sha256_of
from mlxcluster.cluster import keys
from mlxcluster.errors import ClusterError
from mlxcluster.transport.frames import FrameError
from mlxcluster.transport.link import Link

PIECE_BYTES = 1 << 20
MAX_MESSAGE_BYTES = 1 << 24
TIMEOUT_S = 120.0
# Smaller files are copied out of the cache, so that a script may change them.
LINK_ABOVE_BYTES = 1 << 26


def serve(link: Link, files: Mapping[str, Path], timeout_s: float = TIMEOUT_S) -> dict[str, Any]:
    """The other end of `unpack`. Gives the first message that asks for no file."""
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


def missing_packages(listing: Mapping[str, Any]) -> list[str]:
    return [name for name in listing["packages"] if not importlib.util.find_spec(name)]


def unpack(
    link: Link, listing: Mapping[str, Any], folder: Path, say: Callable[[str], None]
) -> None:
    """Lay the files out in `folder`, after fetching those that the cache lacks."""
    cache, files = cache_folder(), listing["files"]
    cache.mkdir(mode=0o700, parents=True, exist_ok=True)
    for place, (digest, _) in files.items():
        inside(folder, place)
        if not re.fullmatch(r"[0-9a-f]{64}", digest):
            raise ClusterError(f"{place!r} was given a malformed hash.")
    lacking = {
        digest: (place, size)
        for place, (digest, size) in files.items()
        if not (cache / digest).is_file() or sha256_of(cache / digest) != digest
    }
    if (total := sum(size for _, size in lacking.values())) > shutil.disk_usage(cache).free:
        raise ClusterError(f"{cache} has no room for the job's {total / 1e6:.0f} MB of files.")
    if lacking:
        say(f"Fetching {len(lacking)} of {len(files)} files, {total / 1e6:.1f} MB.")
    for digest, (place, size) in lacking.items():
        link.send_object({"want": place}, TIMEOUT_S)
        _receive_file(link, cache / digest, size, place)
    for place, (digest, size) in files.items():
        (target := inside(folder, place)).parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)  # From when this node last took part.
        (os.link if size > LINK_ABOVE_BYTES else shutil.copyfile)(cache / digest, target)
        if place in listing["runnable"]:
            target.chmod(0o700)


def cached(listing: Mapping[str, Any]) -> dict[str, Path]:
    """The files as they were sent, for passing them on."""
    return {place: cache_folder() / digest for place, (digest, _) in listing["files"].items()}


def cache_folder() -> Path:
    return keys.home() / "cache"


def inside(folder: Path, place: str) -> Path:
    """Windows' rules know both kinds of slash, so they refuse a way out on any system."""
    if (path := PureWindowsPath(place)).anchor or ".." in path.parts or not path.parts:
        raise ClusterError(f"Refused {place!r}, which is outside the job's folder.")
    return folder / place


def _receive_file(link: Link, path: Path, size: int, place: str) -> None:
    draft, digest = path.with_suffix(f".{secrets.token_hex(4)}"), hashlib.sha256()
    try:
        with draft.open("wb") as file:
            while (piece := link.receive(PIECE_BYTES, TIMEOUT_S)[1]) and file.tell() <= size:
                digest.update(piece)
                file.write(piece)
        if digest.hexdigest() != path.name:
            raise ClusterError(f"{Path(place).name} changed after the job started. Start it again.")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
