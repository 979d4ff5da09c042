"""What git ignores in a folder.

In a repository git itself is asked, since only it knows the index, `info/exclude` and the user's
global rules. Outside one, the .gitignore files are read here.
"""

import contextlib
import os
import re
import subprocess
import sys
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import pathspec

from mlxcluster.errors import InputError, first_line
from mlxcluster.text import read_text

PATIENCE_S = 120.0
# A hook has these set, to a repository that may be another.
_OF_A_HOOK = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")


class GitIgnore:
    def __init__(self, folder: Path, exceptions: Sequence[str], *, is_named: bool) -> None:
        """`exceptions` are patterns with "!", which outrank git's own.

        A folder that `is_named` by the user is not ignored as a whole, though files in it may be.
        """
        self._folder, self._exceptions, self._is_named = folder, exceptions, is_named
        self._kept: dict[Path, set[str]] = {}
        self._specs: dict[Path, pathspec.GitIgnoreSpec] = {}
        self._root = next(filter(_is_repository, [folder, *folder.parents]), None)
        # Outside a repository, the working folder stands for its root.
        here = Path.cwd().resolve()
        self._top = here if folder.is_relative_to(here) else folder

    def ignores(self, path: Path) -> bool:
        """Whether git ignores a file or folder inside this one."""
        below = [x for x in reversed(path.parents) if x.is_relative_to(self._folder)]
        if not self._root:
            name = path.relative_to(self._top).as_posix() + "/" * path.is_dir()
            if self._spec(path.parent).match_file(name):
                return True
        # To each repository, a submodule or another clone in it is a single entry.
        nested = [x for x in below[1:] if _is_repository(x)]
        roots = [self._root, *nested] if self._root else nested
        return any(
            _key(entry) not in self._kept_in(root)
            for root, entry in zip(roots, [*roots[1:], path], strict=False)
        )

    def _spec(self, folder: Path) -> pathspec.GitIgnoreSpec:
        """For the files in `folder`, from the .gitignore files down to it."""
        if folder not in self._specs:
            chain = [x for x in [*reversed(folder.parents), folder] if x.is_relative_to(self._top)]
            rules = [
                moved
                for parent in chain
                for rule in read_rules(parent / ".gitignore")
                for moved in _moved(rule, parent, self._top)
            ]
            if self._is_covered_by(rules):
                if self._is_named:
                    rules = [rule for rule in rules if not self._is_covered_by([rule])]
                else:  # As in git, no rule takes a file back out of an ignored folder.
                    rules = [rule for rule in rules if not rule.startswith("!")]
            rules += [x for rule in self._exceptions for x in _moved(rule, self._folder, self._top)]
            self._specs[folder] = pathspec.GitIgnoreSpec.from_lines(rules)
        return self._specs[folder]

    def _is_covered_by(self, rules: Sequence[str]) -> bool:
        """Whether they ignore this folder as a whole."""
        name = f"{self._folder.relative_to(self._top).as_posix()}/"
        return name != "./" and pathspec.GitIgnoreSpec.from_lines(rules).match_file(name)

    def _kept_in(self, root: Path) -> set[str]:
        """What the repository tracks or would track, with the folders that lead to it."""
        if root not in self._kept:
            start = root if root.is_relative_to(self._folder) else self._folder
            rules = self._opening(start, root)
            rules += [x for rule in self._exceptions for x in _moved(rule, self._folder, root)]
            flags = ["-z", "--cached", "--others", "--exclude-standard"]
            listed = _git(start, "ls-files", *flags, *(f"--exclude={rule}" for rule in rules))
            files = [start / name for name in listed.split("\0") if name]
            folders = {x for parent in {file.parent for file in files} for x in parent.parents}
            self._kept[root] = {_key(x) for x in (*files, *folders, *(x.parent for x in files))}
        return self._kept[root]

    def _opening(self, start: Path, root: Path) -> list[str]:
        """Rules that lead git into `start`, since it heeds no exception in an ignored folder."""
        if start == root:
            return []
        way = [x for x in (start, *start.parents) if x != root and x.is_relative_to(root)]
        rules = [f"!/{_escaped(x.relative_to(root))}/" for x in way]
        name = f"./{start.name}"
        if not self._is_named and _git(start.parent, "check-ignore", "--no-index", name):
            rules.append(f"/{_escaped(start.relative_to(root))}/*")
        return rules


def read_rules(path: Path) -> list[str]:
    rules = []
    for line in read_text(path).split("\n") if path.is_file() else ():
        with contextlib.suppress(ValueError):  # git, too, passes over a line that is no pattern.
            if any(
                x.include is not None for x in pathspec.GitIgnoreSpec.from_lines([line]).patterns
            ):
                rules.append(re.sub(r"(?<!\\)\s+$", "", line))
    return rules


def _moved(rule: str, source: Path, target: Path) -> list[str]:
    """Rewrite a rule of the folder `source` for the folder `target`, if it applies there."""
    sign, pattern = ("!", rule[1:]) if rule.startswith("!") else ("", rule)
    pattern = pattern.lstrip("/") if "/" in pattern.rstrip("/") else f"**/{pattern}"
    pattern += "/*" * pattern.endswith("/**")  # The same to git. pathspec would match the folder.
    if source == target or (pattern.startswith("**/") and target.is_relative_to(source)):
        return [f"{sign}/{pattern}"]
    if source.is_relative_to(target):
        return [f"{sign}/{_escaped(source.relative_to(target))}/{pattern}"]
    inside = pattern.removeprefix(f"{target.relative_to(source).as_posix()}/")
    return [f"{sign}/{inside}"] if inside not in (pattern, "") else []


def _escaped(path: Path) -> str:
    return re.sub(r"[\\*?\[]", r"\\\g<0>", path.as_posix())


def _is_repository(folder: Path) -> bool:
    """In a worktree or a submodule, .git is a file."""
    return os.path.isfile(folder / ".git") or os.path.isfile(folder / ".git/HEAD")  # noqa: PTH113


def _key(path: Path) -> str:
    """On a Mac or Windows, git's index may spell a name otherwise than the disk does."""
    name = str(path)
    return name if sys.platform == "linux" else unicodedata.normalize("NFC", name).casefold()


def _git(folder: Path, *words: str) -> str:
    environment = {name: x for name, x in os.environ.items() if name not in _OF_A_HOOK}
    try:
        done = subprocess.run(
            ["git", *words],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=PATIENCE_S,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        problem = first_line(error)
    else:
        # check-ignore exits with 1, and says nothing, for a path that is not ignored.
        if not done.returncode or (done.returncode == 1 and not done.stderr):
            return os.fsdecode(done.stdout)
        problem = done.stderr.decode(errors="replace").strip().partition("\n")[0]
    raise InputError(
        f"{folder} is in a git repository, but git cannot say what it ignores ({problem}), so "
        "nothing is sent. Make `git status` work there, or send a copy from outside it."
    )
