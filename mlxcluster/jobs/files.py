"""A command's files: those that go with it, and those under outputs/ that come back."""

import contextlib
import filecmp
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from mlxcluster.cluster import keys
from mlxcluster.cluster.nearby import shipping
from mlxcluster.cluster.nearby.parcels import Parcel
from mlxcluster.errors import ClusterError, InputError
from mlxcluster.jobs.spec import WORK
from mlxcluster.transport.link import Link

OUTPUTS = "outputs"
MAX_FILES = 20_000


def pack(source: str | None, inputs: Sequence[str], warn: Callable[[str], None]) -> Parcel:
    parcel = Parcel()
    if source is not None:
        if not (folder := Path(source).expanduser()).is_dir():
            raise InputError(f"--source {source} is not a folder. For a file, use --input.")
        parcel.add_folder(folder.resolve(), WORK, leaving=[f"/{OUTPUTS}/"])
    given: dict[str, str] = {}
    for typed in inputs:
        path, name = _split_input(typed)
        if path.resolve().is_relative_to(keys.home().resolve()):
            raise InputError(f"--input {typed} lies in {keys.home()}, among this machine's keys.")
        found = _walk(path.resolve(), warn) if path.is_dir() else [("", path)]
        for inner, file in found:
            place = PurePosixPath(WORK, name, inner).as_posix()
            if given.setdefault(place, typed) != typed:
                raise InputError(f"--input {given[place]} and {typed} give the job the same file.")
            parcel.files[place] = file
    for place in parcel.files:
        if not _is_safe(place):
            raise InputError(f"{parcel.files[place]} has a name that cannot be sent. Rename it.")
        for folder_name in (x.as_posix() for x in PurePosixPath(place).parents):
            if folder_name in parcel.files or place == f"{WORK}/{OUTPUTS}":
                name = min(folder_name, place, key=lambda x: x not in parcel.files)
                raise InputError(
                    f"The job's {name.removeprefix(WORK + '/')} would be both a file and a "
                    "folder. Give the file another name, as in --input FILE:NAME."
                )
    return parcel


def collect(folder: Path, warn: Callable[[str], None]) -> Parcel:
    """What a job that ran in `folder` wrote under outputs/."""
    parcel, outputs = Parcel(), folder.resolve() / OUTPUTS
    if outputs.is_symlink():
        warn(f"{OUTPUTS} is a link, which is not followed.")
    elif outputs.is_dir():
        for inner, file in _walk(outputs, warn, within=folder.resolve()):
            if _is_safe(place := f"{OUTPUTS}/{inner}"):
                parcel.files[place] = file
            else:
                warn(f"{place} is left out, since on Windows its name would lead elsewhere.")
    return parcel


def merge(folders: Mapping[int, Path]) -> Parcel:
    """The nodes' outputs. Where two differ under one name, the later's goes into node-N/."""
    parcel, taken = Parcel(), set[PurePosixPath]()
    for node, folder in sorted(folders.items()):
        for place, file in collect(folder, lambda _: None).files.items():
            path, first = PurePosixPath(place), parcel.files.get(place)
            if first and filecmp.cmp(first, file, shallow=False):
                continue
            if first or path in taken or any(str(x) in parcel.files for x in path.parents):
                path = PurePosixPath(OUTPUTS, f"node-{node}", *path.parts[1:])
            parcel.files[str(path)] = file
            taken.update(path.parents)
    return parcel


def bring_back(link: Link, listing: Mapping[str, Any], folder: Path) -> list[Path]:
    """Files of the same names are replaced. Nothing is written through a link."""
    if not listing["files"]:
        return []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        draft = tempfile.TemporaryDirectory(prefix=".fetching-", dir=folder)
    except OSError as error:
        raise _unwritable(folder, error.strerror) from error
    brought = []
    with draft:
        shipping.unpack(link, listing, Path(draft.name), lambda _: None)
        for place in listing["files"]:
            target = folder.joinpath(*PurePosixPath(place).parts[1:])
            if not target.parent.resolve().is_relative_to(folder.resolve()):
                raise _unwritable(target, f"a link leads out of {folder}")
            try:
                target.parent.mkdir(parents=True, exist_ok=True)
                Path(draft.name, place).replace(target)
            except OSError as error:
                raise _unwritable(target, error.strerror) from error
            brought.append(target)
    return brought


def sweep_cache(older_than_s: float, *, dry_run: bool = False) -> int:
    """Gives the bytes that it freed. A file that is still arriving has a suffix, and stays."""
    freed = 0
    for file in shipping.cache_folder().glob("*"):
        with contextlib.suppress(OSError):
            facts = file.stat()
            if time.time() - facts.st_mtime >= max(older_than_s, 86400 * bool(file.suffix)):
                freed += facts.st_size * (facts.st_nlink == 1)
                if not dry_run:
                    file.unlink()
    return freed


def _unwritable(path: Path, why: str | None) -> InputError:
    return InputError(
        f"Cannot write {path}: {why}. The queue keeps the outputs for "
        "`mlxcluster job fetch ID --out DIR`."
    )


def _split_input(typed: str) -> tuple[Path, str]:
    """PATH or PATH:NAME, where either may hold a colon of its own."""
    cuts = [len(typed), *(at for at in reversed(range(len(typed))) if typed[at] == ":")]
    for cut in cuts:
        if typed[:cut] and os.path.exists(path := Path(typed[:cut]).expanduser()):  # noqa: PTH110
            break
    else:
        raise InputError(f"--input {typed}: there is no {typed.rpartition(':')[0] or typed}.")
    if not (path.is_file() or path.is_dir()):
        raise InputError(f"--input {typed} is neither a file nor a folder. Save it as a file.")
    name = typed[cut + 1 :] or "./"
    if name.endswith("/") and (path.is_file() or not typed[cut + 1 :]):
        name += Path(os.path.abspath(path)).name  # noqa: PTH100  (a link keeps its name)
    if name.startswith(("/", "\\")) or not _is_safe(f"{WORK}/{name}"):
        raise InputError(f"--input {typed}: {name} would lie outside the job's folder.")
    return path, name


def _is_safe(place: str) -> bool:
    try:
        return bool(shipping.inside(Path(), place))
    except ClusterError:
        return False


def _walk(
    folder: Path, warn: Callable[[str], None], within: Path | None = None
) -> Iterator[tuple[str, Path]]:
    """Regular files by their path in `folder`. A link counts if it leads to one `within`."""
    count, home = 0, keys.home().resolve()
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if Path(parent, name) != home)
        links = [name for name in folders if Path(parent, name).is_symlink()]
        for file in (Path(parent, name) for name in sorted(names + links)):
            inner = file.relative_to(folder).as_posix()
            if not file.is_file() or not file.resolve().is_relative_to(within or folder):
                what = "a link to a folder or to elsewhere" if file.is_symlink() else "no file"
                warn(f"{folder.name}/{inner} is left out, since it is {what}.")
                continue
            if (count := count + 1) > MAX_FILES:
                raise InputError(f"{folder.name}/ has over {MAX_FILES} files. Make an archive.")
            yield inner, file
