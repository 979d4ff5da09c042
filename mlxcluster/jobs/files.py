"""A command's files: those that go with it, and those under outputs/ that come back."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath

from mlxcluster.cluster import keys
from mlxcluster.cluster.shipping import transfer
from mlxcluster.cluster.shipping.bundle import FileBundle
from mlxcluster.errors import ClusterError, InputError
from mlxcluster.jobs.spec import WORK
from mlxcluster.paths import expanded

OUTPUTS = "outputs"
MAX_FILES = 20_000


def pack(source: str | None, inputs: Sequence[str], warn: Callable[[str], None]) -> FileBundle:
    bundle = FileBundle()
    if source is not None:
        if not (folder := expanded(source)).is_dir():
            raise InputError(f"--source {source} is not a folder. For a file, use --input.")
        bundle.add_folder(folder.resolve(), WORK, leaving=[f"/{OUTPUTS}/"])
    given: dict[str, str] = {}
    for typed in inputs:
        path, name = _split_input(typed)
        if path.resolve().is_relative_to(keys.home().resolve()):
            raise InputError(f"--input {typed} lies in {keys.home()}, among this machine's keys.")
        for inner, file in _input_folder(path, bundle, warn) if path.is_dir() else [("", path)]:
            place = PurePosixPath(WORK, name, inner).as_posix()
            if given.setdefault(place, typed) != typed:
                raise InputError(f"--input {given[place]} and {typed} give the job the same file.")
            bundle.files[place] = file
    for place in bundle.files:
        if not _is_safe(place):
            raise InputError(f"{bundle.files[place]} has a name that cannot be sent. Rename it.")
        for folder_name in (x.as_posix() for x in PurePosixPath(place).parents):
            if folder_name in bundle.files or place == f"{WORK}/{OUTPUTS}":
                name = min(folder_name, place, key=lambda x: x not in bundle.files)
                raise InputError(
                    f"The job's {name.removeprefix(WORK + '/')} would be both a file and a "
                    "folder. Give the file another name, as in --input FILE:NAME."
                )
    return bundle


def collect(folder: Path, warn: Callable[[str], None] = lambda _: None) -> FileBundle:
    """What a job that ran in `folder` wrote under outputs/."""
    bundle, outputs = FileBundle(), folder.resolve() / OUTPUTS
    if outputs.is_symlink():
        warn(f"{OUTPUTS} is a link, which is not followed.")
    elif outputs.is_file():
        warn(f"{OUTPUTS} is a file. Only what lies in a folder of that name comes back.")
    elif outputs.is_dir():
        for inner, file in _walk(outputs, warn, within=folder.resolve()):
            if _is_safe(place := f"{OUTPUTS}/{inner}"):
                bundle.files[place] = file
            else:
                warn(f"{place} is left out, since on Windows its name would lead elsewhere.")
    return bundle


def has_outputs(folder: Path) -> bool:
    """Whether `collect` would find any. It stops at the first."""
    outputs = (folder := folder.resolve()) / OUTPUTS
    found = () if outputs.is_symlink() else _walk(outputs, lambda _: None, within=folder)
    return any(_is_safe(f"{OUTPUTS}/{inner}") for inner, _ in found)


def has_unsendable(folder: Path) -> bool:
    """Whether `collect` leaves out something that would be gone with the job's folder."""
    outputs = (folder := folder.resolve()) / OUTPUTS
    is_followed = outputs.is_dir() and not outputs.is_symlink()
    for path in outputs.rglob("*") if is_followed else [outputs]:
        if path.is_file():
            if path == outputs or not _is_safe(path.relative_to(folder).as_posix()):
                return True
        elif path.is_symlink() and path.is_dir():
            target = path.resolve()
            if target.is_relative_to(folder) and not target.is_relative_to(outputs):
                return True
    return False


def _input_folder(
    path: Path, bundle: FileBundle, warn: Callable[[str], None]
) -> list[tuple[str, Path]]:
    folder, selection = path.resolve(), bundle.data_in(path)
    is_gits_own = ".git" in folder.parts  # git has nothing to say of it.
    walk = _walk(folder, warn, takes=lambda file: is_gits_own or selection.takes_data(file))
    found = list(itertools.islice(walk, MAX_FILES + 1))
    if len(found) > MAX_FILES:
        raise InputError(f"--input {path} has over {MAX_FILES} files. Make an archive.")
    if all(inner.startswith(".") for inner, _ in found) and (account := selection.account(())):
        raise InputError(f"--input {path} would be empty. {account} !* sends them all.")
    return found


def _split_input(typed: str) -> tuple[Path, str]:
    """PATH or PATH:NAME, where either may hold a colon of its own."""
    cuts = [len(typed), *(at for at in reversed(range(len(typed))) if typed[at] == ":")]
    for cut in cuts:
        if typed[:cut] and os.path.exists(path := expanded(typed[:cut])):  # noqa: PTH110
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
        return bool(transfer.inside(Path(), place))
    except ClusterError:
        return False


def _walk(
    folder: Path,
    warn: Callable[[str], None],
    within: Path | None = None,
    takes: Callable[[Path], bool] = lambda _: True,
) -> Iterator[tuple[str, Path]]:
    """Regular files by their path in `folder`. A link counts if it leads to one `within`."""
    home = keys.home().resolve()
    for parent, folders, names in os.walk(folder):
        folders[:] = [
            x for x in sorted(folders) if Path(parent, x) != home and takes(Path(parent, x))
        ]
        links = [name for name in folders if Path(parent, name).is_symlink()]
        for file in (Path(parent, name) for name in sorted(names + links)):
            inner = file.relative_to(folder).as_posix()
            if not file.is_file() or not file.resolve().is_relative_to(within or folder):
                what = "a link to a folder or to elsewhere" if file.is_symlink() else "no file"
                warn(f"{folder.name}/{inner} is left out, since it is {what}.")
            elif takes(file):
                yield inner, file
