"""Answers the names that `mlxcluster train` does not take, all at once, with those that it does."""

import functools
from collections.abc import Callable, Iterable, Mapping
from importlib.metadata import EntryPoints, entry_points
from typing import Any

from mlxcluster.errors import InputError, did_you_mean
from mlxcluster.settings import options
from mlxcluster.settings.counterparts import COUNTERPARTS, counterpart
from mlxcluster.settings.schema import flag_of

# Flags and keywords, which no file holds.
OF_THE_COMMAND = ("config", "resume_checkpoint", "dry_run")


@functools.cache
def algos() -> EntryPoints:
    return entry_points(group="mlxcluster.applications")


class Names:
    """The names of one algo's settings. Other algos are imported only for a name that it lacks."""

    def __init__(self, algo: str) -> None:
        self.algo, self.known = algo, options(algos()[algo].load().settings)

    def owners(self, name: str) -> list[str]:
        return sorted(x.name for x in algos() if name in options(x.load().settings))

    def check(self, raw: Mapping[str, Any], where: str, spell: Callable[[str], str] = str) -> None:
        """Report all bad names and values at once, to port another library's file in one go."""
        problems, known = [], self.known
        for name, value in raw.items():
            if name not in known:
                problems.append(self.answer(name, name, _as_key))
                continue
            try:
                known[name].parse(value, spell(name))
            except InputError as error:
                problems.append(f"{error} {self._note_on_ours(name)}".strip())
        refuse(where, problems)

    def refuse_flags(self, command: str, words: Iterable[str]) -> None:
        """`words` are those that the parser left over, flags with their values."""
        flags = (word.split("=")[0] for word in words if word.startswith("--"))
        names = {x: x[2:].replace("-", "_").removeprefix("no_") for x in flags}
        refuse(command, [self.answer(flag, name, flag_of) for flag, name in names.items()])

    def refuse_keywords(self, function: str, keywords: Iterable[str]) -> None:
        """Refuse keywords that no algo has. A file or a resume may yet choose another algo."""
        known = {*self.known, *OF_THE_COMMAND}
        unknown = (name for name in keywords if name not in known and not self.owners(name))
        refuse(function, [self.answer(name, name, str) for name in unknown])

    def answer(self, typed: str, name: str, spell: Callable[[str], str]) -> str:
        """`spell` writes one of our names as the user would type it here."""
        known = [*self.known, *OF_THE_COMMAND]
        for library in COUNTERPARTS if name not in known else ():
            row = counterpart(library, name, self.algo, known)
            if row and row.ours == name:  # Another algo's, under the same name.
                break
            if row and row.ours:
                owners = [] if row.ours in known else self.owners(row.ours)
                where = f", of {spell('algo')} {' or '.join(owners)}" if owners else ""
                return f"{typed} is {spell(row.ours)} here{where}. {row.note}".strip()
            if row:
                kind = "Remove it." if row.is_optional else "It is not supported."
                return f"{typed} is {library}'s. {kind} {row.note}".strip()
        if name not in known and (owners := self.owners(name)):
            return (
                f"{self.algo} has no setting {typed!r}. Remove it, or set {spell('algo')} to "
                f"{' or '.join(owners)}."
            )
        return f"there is no setting {typed!r}.{did_you_mean(spell(name), map(spell, known))}"

    def _note_on_ours(self, name: str) -> str:
        rows = (counterpart(library, name, self.algo, self.known) for library in COUNTERPARTS)
        return " ".join(row.note for row in rows if row and row.ours == name)


def _as_key(name: str) -> str:
    return flag_of(name) if name in OF_THE_COMMAND else name


def refuse(where: str, problems: list[str]) -> None:
    if len(problems) == 1:
        raise InputError(f"{where}: {problems[0]}")
    if problems:
        raise InputError("\n  ".join([f"{where} needs {len(problems)} changes:", *problems]))
