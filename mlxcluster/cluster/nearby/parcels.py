"""Which files a job needs: a script's folder, a reward file's modules, data and models."""

import ast
import contextlib
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pathspec

from mlxcluster.arrays.files import sha256_of
from mlxcluster.cluster import keys
from mlxcluster.errors import InputError
from mlxcluster.paths import spelling
from mlxcluster.text import read_text

MAX_FOLDER_BYTES, MAX_FOLDER_FILES = 100 << 20, 5000
ALWAYS_IGNORED = [".*", "__pycache__/", "node_modules/", "checkpoints/", "runs/", "eval-rollouts/"]
# A rank needs only its own framework, and a mixed job's script names both.
_OPTIONAL = {"mlx", "mlx_lm", "torch", "torch_compat", "mlxcluster"}


@dataclass
class Parcel:
    """Files by the place that each gets in the joiner's folder for the job."""

    files: dict[str, Path] = field(default_factory=dict)
    # Where each path that the command names is, among those places.
    copies: dict[str, str] = field(default_factory=dict)
    working_folder: str = "work"
    packages: set[str] = field(default_factory=set)
    # Files that a run may prune before a latecomer asks for them.
    fleeting: set[Path] = field(default_factory=set)
    _places: dict[Path, str] = field(default_factory=dict)
    _code: dict[Path, Path] = field(default_factory=dict)  # Each original, and its snapshot.

    def add(self, typed: str, path: Path, files: Iterable[Path] | None = None) -> None:
        """A file, or those `files` of a folder. Two spellings of one path share a copy."""
        name = (path.name if files is None else path.resolve().name) or "folder"
        place = self._places.setdefault(path.resolve(), f"inputs/{len(self.copies)}/{name}")
        self.copies[spelling(typed)] = place
        for file in [path] if files is None else files:
            self.files[f"{place}/{file.relative_to(path).as_posix()}".removesuffix("/.")] = file

    def add_module(self, typed: str, path: Path) -> None:
        """A Python file, and those beside it that it imports."""
        path, folder = path.resolve(), f"inputs/{len(self.copies)}"
        self.copies[spelling(typed)] = f"{folder}/{path.name}"
        for file in self._follow_imports(path):
            self.files[f"{folder}/{file.relative_to(path.parent).as_posix()}"] = file

    def add_modules(self, path: Path, place: str) -> None:
        """A module or a package, and those beside it that it imports."""
        inside = (x for x in path.rglob("*.py") if "/." not in f"/{x.relative_to(path).as_posix()}")
        for start in inside if path.is_dir() else [path]:
            for file in self._follow_imports(start, path.parent):
                self.files[f"{place}/{file.relative_to(path.parent).as_posix()}"] = file

    def add_folder(self, folder: Path, place: str, leaving: Iterable[str] = ()) -> None:
        """Without what it ignores, or what the patterns `leaving` match."""
        for file in _within_limits(folder, _unignored(folder, leaving)):
            self.files[f"{place}/{file.relative_to(folder).as_posix()}"] = file

    def add_script(self, typed: str, path: Path, leaving: Iterable[str] = ()) -> None:
        """With its folder, which lies as it does here if it is in the working folder."""
        script, here = path.resolve(), Path.cwd().resolve()
        folder, place = script.parent, Path("work")
        if folder.is_relative_to(here):
            place /= folder.relative_to(here)
        elif here.is_relative_to(folder):
            self.working_folder = (place / here.relative_to(folder)).as_posix()
        self._follow_imports(script)
        self.files[(place / script.name).as_posix()] = script
        self.add_folder(folder, place.as_posix(), leaving)
        self.copies[spelling(typed)] = (place / script.name).as_posix()
        # The script may put a folder of its own on sys.path.
        self.packages -= {
            part.removesuffix(".py")
            for x in self.files
            if x.endswith(".py")
            for part in x.split("/")
        }

    def snapshot(self, folder: Path) -> None:
        """Serve code and the script's folder from copies, since a log there keeps growing."""
        for i, (place, file) in enumerate(self.files.items()):
            is_code = file.suffix in (".py", ".yaml", ".yml")
            if is_code or place.startswith("work/") or file in self.fleeting:
                keep = _link_or_copy if file in self.fleeting else shutil.copy
                with contextlib.suppress(OSError):  # `listing` names a file that cannot be read.
                    keep(file, kept := folder / f"file-{i}")
                    self.files[place] = kept
                    self._code |= {file: kept} if is_code else {}

    def check_code_is_unchanged(self) -> None:
        """Rank 0 runs the originals."""
        for file, copy in self._code.items():
            if not file.is_file() or file.read_bytes() != copy.read_bytes():
                raise InputError(f"{file} changed while the nodes joined. Start the job again.")

    def listing(self) -> dict[str, Any]:
        """For the joiner."""
        try:
            files = {place: [sha256_of(f), f.stat().st_size] for place, f in self.files.items()}
        except OSError as error:
            raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
        runnable = [place for place, file in self.files.items() if file.stat().st_mode & 0o100]
        needs = {
            "runnable": runnable,
            "packages": sorted(self.packages),
            "working_folder": self.working_folder,
        }
        return {"files": files, "copies": self.copies, **needs}

    def _follow_imports(self, start: Path, top: Path | None = None) -> list[Path]:
        """Notes the packages too. Imports under `if`, `try` or `def` may be optional."""
        found, top = [start], top or start.parent
        for file in found:
            for name, is_certain in _imports(file):
                package = top / name
                inside = package.rglob("*.py") if any(package.glob("*.py")) else ()
                shown = (x for x in inside if "/." not in f"/{x.relative_to(package).as_posix()}")
                local = [*top.glob(f"{name}.py"), *shown]
                found += [module for module in local if module not in found]
                if is_certain and file == start and not local:
                    self.packages |= {name} - _OPTIONAL - set(sys.stdlib_module_names)
        return found


def _imports(file: Path) -> Iterator[tuple[str, bool]]:
    with contextlib.suppress(OSError, SyntaxError, ValueError):  # Running it will say so.
        tree = ast.parse(file.read_bytes())
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                yield from ((x.name.partition(".")[0], node in tree.body) for x in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module.partition(".")[0], node in tree.body


def _unignored(folder: Path, leaving: Iterable[str]) -> Iterator[Path]:
    """Never our keys, an environment, or what a link leads to outside the folder."""
    rules = [*_rules(folder / ".gitignore"), *ALWAYS_IGNORED, *leaving]
    rules += _rules(folder / ".mlxclusterignore")
    ignored, home = pathspec.GitIgnoreSpec.from_lines(rules), keys.home().resolve()
    if folder.is_relative_to(home):
        raise InputError(f"{folder} lies in {home}, which holds this machine's keys. Move it.")
    for parent, folders, names in os.walk(folder):
        inside = Path(parent).relative_to(folder)
        folders[:] = [
            name
            for name in sorted(folders)
            if not ignored.match_file(f"{(inside / name).as_posix()}/")
            and not any(Path(parent, name, x).exists() for x in ("pyvenv.cfg", "conda-meta"))
        ]
        for file in (Path(parent, name) for name in sorted(names)):
            is_own = file.resolve().is_relative_to(folder) and not file.resolve().is_relative_to(
                home
            )
            if (
                is_own
                and file.is_file()
                and not ignored.match_file((inside / file.name).as_posix())
            ):
                yield file


def _rules(path: Path) -> Iterator[str]:
    for line in read_text(path).split("\n") if path.is_file() else ():
        with contextlib.suppress(ValueError):  # git, too, passes over a line that is no pattern.
            pathspec.GitIgnoreSpec.from_lines([line])
            yield line


def _within_limits(folder: Path, files: Iterable[Path]) -> list[Path]:
    sizes: dict[Path, int] = {}
    total = 0
    for file in files:
        total += sizes.setdefault(file, file.stat().st_size)
        if total > MAX_FOLDER_BYTES or len(sizes) > MAX_FOLDER_FILES:
            largest = max(sizes, key=sizes.__getitem__).relative_to(folder)
            raise InputError(
                f"The folder {folder} has over {MAX_FOLDER_BYTES >> 20} MB or "
                f"{MAX_FOLDER_FILES} files to send, such as {largest}. List what the job does not "
                "need in .mlxclusterignore there, or give the job a folder of its own."
            )
    return list(sizes)


def _link_or_copy(file: Path, target: Path) -> None:
    try:
        target.hardlink_to(file.resolve())
    except OSError:  # Another file system, or one without links.
        shutil.copy(file, target)
