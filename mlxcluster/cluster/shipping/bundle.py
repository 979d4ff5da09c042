"""Which files a job needs: a script's folder, a reward file's modules, data and models."""

import ast
import contextlib
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlxcluster import disk
from mlxcluster.arrays.files import sha256_of
from mlxcluster.cluster.shipping.selection import OWN_RULES, Selection
from mlxcluster.errors import InputError
from mlxcluster.paths import spelling

MAX_FOLDER_BYTES, MAX_FOLDER_FILES = 100 << 20, 5000
# A rank needs only its own framework, and a mixed job's script names both.
_OPTIONAL = {"mlx", "mlx_lm", "torch", "torch_compat", "mlxcluster"}


@dataclass
class FileBundle:
    """A job's files, keyed by their place: the relative path that each gets on the receiver."""

    files: dict[str, Path] = field(default_factory=dict)
    # The place of each path that the command names.
    copies: dict[str, str] = field(default_factory=dict)
    working_folder: str = "work"
    packages: set[str] = field(default_factory=set)
    # Files that a run may prune before a late node asks for them.
    prunable: set[Path] = field(default_factory=set)
    # The places of settings files, which may hold a key or a password.
    config: str | None = None
    manifests: set[str] = field(default_factory=set)
    # Files that a node fetches only once it needs them, with their hashes.
    on_demand: dict[str, tuple[Path, str]] = field(default_factory=dict)
    # Files that exist only on the receiver. `snapshot` writes them.
    texts: dict[str, str] = field(default_factory=dict)
    _places: dict[Path, str] = field(default_factory=dict)
    _code: dict[Path, Path] = field(default_factory=dict)  # Each original, and its snapshot.
    _selections: list[Selection] = field(default_factory=list)

    def add(self, typed: str, path: Path, files: Iterable[Path] | None = None) -> None:
        """Add a file, or those `files` of a folder. Two spellings of one path share a copy."""
        name = (path.name if files is None else path.resolve().name) or "folder"
        place = self._places.setdefault(path.resolve(), f"inputs/{len(self.copies)}/{name}")
        self.copies[spelling(typed)] = place
        for file in [path] if files is None else files:
            self.files[f"{place}/{file.relative_to(path).as_posix()}".removesuffix("/.")] = file

    def add_module(self, typed: str, path: Path) -> None:
        """Add a Python file, and the files beside it that it imports."""
        path, folder = path.resolve(), f"inputs/{len(self.copies)}"
        self.copies[spelling(typed)] = f"{folder}/{path.name}"
        for file in self._follow_imports(path, self._select(path.parent)):
            self.files[f"{folder}/{file.relative_to(path.parent).as_posix()}"] = file

    def add_modules(self, path: Path, place: str) -> None:
        """Add a module or a package, and those beside it that it imports."""
        selection = self._select(path.parent)
        if path.stem in sys.modules:  # Otherwise the import may be conditional.
            _check_import(path.stem, selection, "The function")
        for start in filter(selection.takes_module, _modules_in(path) if path.is_dir() else [path]):
            for file in self._follow_imports(start, selection):
                self.files[f"{place}/{file.relative_to(path.parent).as_posix()}"] = file

    def add_folder(self, folder: Path, place: str, leaving: Iterable[str] = ()) -> None:
        """Add a folder that the user named, except ignored files and the patterns in `leaving`."""
        self._add_selected(self._select(folder, leaving, is_named=True), place)

    def data_in(self, folder: Path) -> Selection:
        """The selection for a data folder that the user named. `left_out` reports what it skips."""
        return self._select(folder.resolve(), is_named=True)

    def add_script(self, typed: str, path: Path, leaving: Iterable[str] = ()) -> None:
        """Add a script with its folder, keeping its position relative to the working folder."""
        script, here = path.resolve(), Path.cwd().resolve()
        folder, place = script.parent, Path("work")
        if folder.is_relative_to(here):
            place /= folder.relative_to(here)
        elif here.is_relative_to(folder):
            self.working_folder = (place / here.relative_to(folder)).as_posix()
        # A separate selection, or `left_out` would count a module twice.
        self._follow_imports(script, Selection(folder))
        self.files[(place / script.name).as_posix()] = script
        self._add_selected(self._select(folder, leaving), place.as_posix())
        self.copies[spelling(typed)] = (place / script.name).as_posix()
        # The script may put a folder of its own on sys.path.
        self.packages -= {
            part.removesuffix(".py")
            for x in self.files
            if x.endswith(".py")
            for part in x.split("/")
        }

    def left_out(self) -> list[str]:
        """For the user: a line for each folder of which files are not sent."""
        sent = {*self.files.values(), *(file for file, _ in self.on_demand.values())}
        return list(dict.fromkeys(filter(None, (x.account(sent) for x in self._selections))))

    def snapshot(self, folder: Path) -> None:
        """Serve code and the script's folder from copies, since a log there keeps growing."""
        for i, (place, file) in enumerate(self.files.items()):
            is_code = file.suffix in (".py", ".yaml", ".yml")
            if is_code or place.startswith("work/") or file in self.prunable:
                with contextlib.suppress(OSError):  # `listing` names a file that cannot be read.
                    disk.clone(file.resolve(), kept := folder / f"file-{i}")
                    self.files[place] = kept
                    self._code |= {file: kept} if is_code else {}
        for i, (place, text) in enumerate(self.texts.items()):
            self.files[place] = folder / f"text-{i}"
            self.files[place].write_text(text, encoding="utf-8")

    def check_code_is_unchanged(self) -> None:
        """Rank 0 runs the originals, so they must still equal the snapshot."""
        for file, copy in self._code.items():
            if not file.is_file() or file.read_bytes() != copy.read_bytes():
                raise InputError(f"{file} changed while the nodes joined. Start the job again.")

    def listing(self) -> dict[str, Any]:
        """The manifest for the receiver: hashes, sizes and required packages."""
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

    def _add_selected(self, selection: Selection, place: str) -> None:
        for file in _within_limits(selection.folder, selection.files()):
            self.files[f"{place}/{file.relative_to(selection.folder).as_posix()}"] = file

    def _select(self, folder: Path, leaving: Iterable[str] = (), **details: bool) -> Selection:
        self._selections.append(Selection(folder, leaving, **details))
        return self._selections[-1]

    def _follow_imports(self, start: Path, selection: Selection) -> list[Path]:
        """Local modules that `start` imports. Also records the packages of top-level imports."""
        found, top = [start], selection.folder
        for file in found:
            for name, is_certain in _imports(file):
                inside = _modules_in(top / name) if any((top / name).glob("*.py")) else ()
                beside = [x for x in (top / f"{name}.py", *inside) if x.is_file()]
                found += [x for x in beside if x not in found and selection.takes_module(x)]
                if is_certain and file == start:
                    _check_import(name, selection, start.name)
                    if not set(beside) & set(found):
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


def _modules_in(package: Path) -> list[Path]:
    found = package.rglob("*.py")
    return [x for x in found if "/." not in f"/{x.relative_to(package).as_posix()}"]


def _check_import(name: str, selection: Selection, importer: str) -> None:
    """Refuse an ignored module here, rather than by an ImportError on another machine."""
    for file in (selection.folder / f"{name}.py", selection.folder / name / "__init__.py"):
        if file.is_file() and not selection.takes_module(file):
            pattern = file.name if file.stem == name else f"{name}/"
            raise InputError(
                f"{importer} imports {file}, which git or {OWN_RULES} ignores, so it stays on "
                f"this machine. To send it, add !{pattern} to {selection.folder / OWN_RULES}."
            )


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
