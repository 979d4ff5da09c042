"""Bringing a job's outputs home, to a folder that may hold files of the same names.

| What is there already           | If the job succeeded             | If not                     |
| The same bytes                  | It stays.                        | It stays.                  |
| An earlier job's, as it came    | It is replaced.                  | It stays, and this job's   |
| Anything else                   | It becomes NAME.before-job-7.EXT | go into failed-job-7/.     |
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from mlxcluster import disk, units
from mlxcluster.arrays.files import sha256_of
from mlxcluster.cluster.shipping import transfer
from mlxcluster.errors import InputError
from mlxcluster.jobs import state_folder
from mlxcluster.jobs.spec import SUCCEEDED
from mlxcluster.jobs.wire import Message
from mlxcluster.transport.link import Link


def download_into(
    link: Link, listing: Message, folder: Path, job: Message, say: Callable[[str], None]
) -> list[Path]:
    """Nothing there is touched until all have arrived, and nothing is written through a link."""
    if not listing["files"]:
        return []
    transfer.check(listing, folder)
    try:
        with transfer.writing(folder):
            new = _lacking(listing, folder)
            if job["state"] != SUCCEEDED and any(_is_taken(folder, place) for place in new):
                folder /= f"{job['state']}-job-{job['id']}"
                say(f"So that no earlier file is replaced, this job's are in {folder}.")
                new = _lacking(listing, folder)
            for place in new:
                _check_the_way(folder, _target(folder, place))
            disk.clear_drafts(folder)
        with disk.draft_in(folder) as draft:
            transfer.download(link, listing | {"files": new}, draft)
            aside = _move_in(draft, list(new), folder, f"before-job-{job['id']}")
    except transfer.CannotStore as error:
        advice = f"The outputs are kept for `mlxcluster job fetch {job['id']} --out DIR`."
        raise InputError(f"{error} {advice}") from error
    if aside:
        more = f", and {units.count(len(aside) - 1, 'other')} likewise" * (len(aside) > 1)
        say(f"A file that no job wrote was in the way. It is now {aside[0]}{more}.")
    return [_target(folder, place) for place in listing["files"]]


def _target(folder: Path, place: str) -> Path:
    return folder.joinpath(*PurePosixPath(place).parts[1:])


def _lacking(listing: Message, folder: Path) -> Message:
    def is_there(path: Path, digest: str, size: int) -> bool:
        with contextlib.suppress(OSError):
            is_alike = path.is_file() and not path.is_symlink() and path.stat().st_size == size
            return is_alike and sha256_of(path) == digest
        return False

    files = listing["files"].items()
    return {place: facts for place, facts in files if not is_there(_target(folder, place), *facts)}


def _is_taken(folder: Path, place: str) -> bool:
    target = _target(folder, place)
    return os.path.lexists(target) or any(parent.is_file() for parent in target.parents)


def _check_the_way(folder: Path, target: Path) -> None:
    if not Path(os.path.realpath(target.parent)).is_relative_to(os.path.realpath(folder)):
        raise transfer.CannotStore(f"Cannot write {target}: a link leads out of {folder}.")
    if target.is_dir() and not target.is_symlink():
        raise transfer.CannotStore(f"Cannot write {target}: it is a folder.")
    for file in filter(Path.is_file, target.parents):
        raise transfer.CannotStore(f"Cannot write {target}: {file} is a file.")


def _move_in(draft: Path, places: list[str], folder: Path, why: str) -> list[Path]:
    """Returns the files that it had to rename."""
    aside, receipts = [], _Receipts(folder)
    with contextlib.closing(receipts):
        for place in places:
            with transfer.writing(target := _target(folder, place)):
                target.parent.mkdir(parents=True, exist_ok=True)
                if os.path.lexists(target) and receipts.stamps.get(place) != _stamp(target):
                    aside.append(disk.set_aside(target, why))
                (draft / place).replace(target)
                receipts.stamps[place] = _stamp(target)
    return aside


def _stamp(path: Path) -> list[int]:
    facts = path.lstat()
    return [facts.st_size, facts.st_mtime_ns]


class _Receipts:
    """Which files of a folder we downloaded. Without a receipt, a file counts as the user's."""

    def __init__(self, folder: Path) -> None:
        name = hashlib.sha256(os.fsencode(os.path.realpath(folder))).hexdigest()[:32]
        self._path = state_folder() / "receipts" / f"{name}.json"
        self.stamps: dict[str, list[int]] = {}
        with contextlib.suppress(OSError, ValueError, TypeError):
            self.stamps.update(json.loads(self._path.read_bytes()))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(exist_ok=True)
            disk.write_json(self._path, self.stamps)
