"""Which files a job needs: a script's folder, a reward file's modules, data and models."""

import ast
import contextlib
import hashlib
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pathspec

from mlxcluster.errors import InputError
from mlxcluster.paths import spelling
from mlxcluster.text import read_text

MAX_FOLDER_BYTES, MAX_FOLDER_FILES = 100 << 20, 5000
IGNORE_FILES = (".gitignore", ".mlxclusterignore")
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

    def add(self, typed: str, path: Path, files: Iterable[Path] | None = None) -> None:
        """A file, or those `files` of a folder."""
        place = f"inputs/{len(self.copies)}/{path.resolve().name or 'folder'}"
        self.copies[spelling(typed)] = place
        for file in [path] if files is None else files:
            self.files[f"{place}/{file.relative_to(path).as_posix()}".removesuffix("/.")] = file

    def add_module(self, typed: str, path: Path) -> None:
        """A Python file, and those beside it that it imports."""
        folder = f"inputs/{len(self.copies)}"
        self.copies[spelling(typed)] = f"{folder}/{path.name}"
        for file in self._follow_imports(path):
            self.files[f"{folder}/{file.relative_to(path.parent).as_posix()}"] = file

    def add_script(self, typed: str, path: Path) -> None:
        """With its folder, which lies as it does here if it is in the working folder."""
        script, here = path.resolve(), Path.cwd().resolve()
        folder, place = script.parent, Path("work")
        if folder.is_relative_to(here):
            place /= folder.relative_to(here)
        elif here.is_relative_to(folder):
            self.working_folder = (place / here.relative_to(folder)).as_posix()
        self._follow_imports(script)
        for file in (script, *_within_limits(folder, _unignored(folder))):
            self.files[(place / file.relative_to(folder)).as_posix()] = file
        self.copies[spelling(typed)] = (place / script.name).as_posix()

    def listing(self) -> dict[str, Any]:
        """For the joiner."""
        try:
            files = {place: [digest_of(f), f.stat().st_size] for place, f in self.files.items()}
        except OSError as error:
            raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
        needs = {"packages": sorted(self.packages), "working_folder": self.working_folder}
        return {"files": files, "copies": self.copies, **needs}

    def _follow_imports(self, start: Path) -> list[Path]:
        """Notes the packages too. Imports under `if`, `try` or `def` may be optional."""
        found = [start]
        for file in found:
            for name, is_certain in _imports(file):
                local = [*start.parent.glob(f"{name}.py"), *(start.parent / name).rglob("*.py")]
                found += [module for module in local if module not in found]
                if is_certain and file == start and not local:
                    self.packages |= {name} - _OPTIONAL - set(sys.stdlib_module_names)
        return found


def digest_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


def _imports(file: Path) -> Iterator[tuple[str, bool]]:
    with contextlib.suppress(OSError, SyntaxError, ValueError):  # Running it will say so.
        tree = ast.parse(file.read_bytes())
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                yield from ((x.name.partition(".")[0], node in tree.body) for x in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module.partition(".")[0], node in tree.body


def _unignored(folder: Path) -> Iterator[Path]:
    """Nothing that a link leads to outside the folder, and no virtual environment."""
    rules = [read_text(folder / name) for name in IGNORE_FILES if (folder / name).is_file()]
    ignored = pathspec.GitIgnoreSpec.from_lines([*ALWAYS_IGNORED, *"\n".join(rules).split("\n")])
    for parent, folders, names in os.walk(folder):
        inside = Path(parent).relative_to(folder)
        folders[:] = [
            name
            for name in sorted(folders)
            if not ignored.match_file(f"{(inside / name).as_posix()}/")
            and not Path(parent, name, "pyvenv.cfg").exists()
        ]
        for file in (Path(parent, name) for name in sorted(names)):
            is_own = file.is_file() and file.resolve().is_relative_to(folder)
            if is_own and not ignored.match_file((inside / file.name).as_posix()):
                yield file


def _within_limits(folder: Path, files: Iterable[Path]) -> list[Path]:
    sizes: dict[Path, int] = {}
    total = 0
    for file in files:
        total += sizes.setdefault(file, file.stat().st_size)
        if total > MAX_FOLDER_BYTES or len(sizes) > MAX_FOLDER_FILES:
            largest = max(sizes, key=sizes.__getitem__).relative_to(folder)
            raise InputError(
                f"The script's folder {folder} has over {MAX_FOLDER_BYTES >> 20} MB or "
                f"{MAX_FOLDER_FILES} files to send, such as {largest}. List what the job does not "
                "need in .mlxclusterignore there, or give the script a folder of its own."
            )
    return list(sizes)
