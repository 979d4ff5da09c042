"""Which files of a folder are sent to other machines, and a report of those that are not."""

import errno
import itertools
import os
import stat
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator
from pathlib import Path

import pathspec

from mlxcluster.cluster import keys
from mlxcluster.cluster.shipping.gitignore import GitIgnore, read_rules
from mlxcluster.errors import InputError

OWN_RULES = ".mlxclusterignore"
GENERATED = ["__pycache__/", "node_modules/", "checkpoints/", "runs/", "eval-rollouts/"]
MOST_COUNTED, MOST_NAMED = 10_000, 3

IGNORED, LISTED = "ignored by git", f"listed in {OWN_RULES}"
HIDDEN, MADE = "hidden", "made by runs or tools"
_CAN_BE_SENT = (IGNORED, HIDDEN, MADE)
_NEVER_MISSED = (".git", ".gitignore", OWN_RULES, ".DS_Store", "__pycache__")


class Selection:
    def __init__(
        self, folder: Path, leaving: Iterable[str] = (), *, is_named: bool = False
    ) -> None:
        """`leaving` are more patterns of generated files. For `is_named`, see `GitIgnore`."""
        self.folder, self._home = folder, keys.home().resolve()
        own, made = read_rules(folder / OWN_RULES), [*GENERATED, *leaving]
        self._reasons = [HIDDEN, *[MADE] * len(made), *[LISTED] * len(own)]
        self._rules = pathspec.GitIgnoreSpec.from_lines([".*", *made, *own])
        exceptions = [rule for rule in own if rule.startswith("!")]
        self._git = GitIgnore(folder, exceptions, is_named=is_named)
        self._left_out: dict[Path, str] = {}

    def files(self) -> Iterator[Path]:
        """The files to send: never our keys, a Python environment, or a link's target outside."""
        if self.folder.is_relative_to(self._home):
            raise InputError(
                f"{self.folder} lies in {self._home}, which holds this machine's keys. Move it."
            )
        for parent, folders, names in os.walk(self.folder, onerror=_unreadable):
            folders[:] = [name for name in sorted(folders) if self._takes(Path(parent, name))]
            yield from filter(self._takes, (Path(parent, name) for name in sorted(names)))

    def takes_module(self, file: Path) -> bool:
        """Whether to send an imported module, which may lie in any folder or behind a link."""
        if self.folder.is_relative_to(self._home):  # A job's copy was already filtered.
            return True
        first_link = next((x for x in self._way_to(file) if x.is_symlink()), file)
        if reason := self._ignoring(first_link) or self._ignoring_its_target(file):
            self._left_out[file] = reason
        return not reason

    def takes_data(self, path: Path) -> bool:
        """Whether to send a file of a data folder, whose hidden and generated files go too."""
        if reason := self._ignoring(path) or self._ignoring_its_target(path):
            self._left_out[path] = reason
        return not reason

    def account(self, sent: Container[Path]) -> str | None:
        """How many files were left out, and why. Those in `sent` were named, and so went anyway."""
        counts, names = Counter[str](), defaultdict[str, list[str]](list)
        for path, reason in self._left_out.items():
            if path not in sent and (count := _count(path, MOST_COUNTED + 1 - counts[reason])):
                counts[reason] += count
                names[reason].append(self._name(path))
        if not counts:
            return None
        parts = [f"{_files(counts[x])} {x} ({_some(names[x])})" for x in counts]
        way = f" To send one, add !NAME to {OWN_RULES} there." * any(map(counts.get, _CAN_BE_SENT))
        return f"Left out of {self.folder}: {'; '.join(parts)}.{way}"

    def _takes(self, path: Path) -> bool:
        is_special = os.path.exists(path) and not (path.is_file() or path.is_dir())  # noqa: PTH110
        reason = "not regular" if is_special else None  # git passes over these, whatever its rules.
        reason = reason or self._ignoring(path) or self._by_default(path) or self._unfit(path)
        if reason and path.name not in _NEVER_MISSED:
            self._left_out[path] = reason
        return not reason

    def _ignoring(self, path: Path) -> str | None:
        if self._git.ignores(path):
            return IGNORED
        return LISTED if self._by_default(path) == LISTED else None

    def _ignoring_its_target(self, path: Path) -> str | None:
        """A link is sent as the file that it leads to."""
        target = Path(os.path.realpath(path))
        if target == path or not target.is_relative_to(self.folder):
            return None
        is_asked_for = self._rules.check_file(self._name(path)).include is False
        return None if is_asked_for else self._ignoring(target)

    def _by_default(self, path: Path) -> str | None:
        match = self._rules.check_file(self._name(path))
        return self._reasons[match.index] if match.include and match.index is not None else None

    def _unfit(self, path: Path) -> str | None:
        try:
            mode = path.stat().st_mode
        except OSError as error:
            return "in a loop of links" if error.errno == errno.ELOOP else "behind a broken link"
        target = path.resolve()
        if target.is_relative_to(self._home):
            return "among this machine's keys"
        if path.is_symlink() and (stat.S_ISDIR(mode) or not target.is_relative_to(self.folder)):
            return "linked to a folder or to outside"
        if stat.S_ISDIR(mode):
            marks = (path / "pyvenv.cfg", path / "conda-meta")
            return "in a Python environment" if any(map(os.path.exists, marks)) else None
        return self._ignoring_its_target(path)

    def _name(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix() + "/" * path.is_dir()

    def _way_to(self, file: Path) -> list[Path]:
        return [x for x in reversed(file.parents) if x.is_relative_to(self.folder)][1:]


def _unreadable(error: OSError) -> None:
    raise InputError(f"Cannot read {error.filename}: {error.strerror}. List it in {OWN_RULES}.")


def _count(path: Path, most: int) -> int:
    if path.is_symlink() or not path.is_dir():
        return min(1, most)
    names = (name for _, _, names in os.walk(path) for name in names)
    return len(list(itertools.islice(names, most)))


def _files(count: int) -> str:
    if count > MOST_COUNTED:
        return f"over {MOST_COUNTED:,} files"
    return f"{count:,} file{'s' * (count > 1)}"


def _some(names: list[str]) -> str:
    return ", ".join(names[:MOST_NAMED] + ["..."] * (len(names) > MOST_NAMED))
