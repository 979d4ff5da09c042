"""A row of a user's table, which remembers where it came from."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from mlxcluster.errors import InputError


@dataclass(frozen=True)
class Row:
    where: str  # "posts.csv, line 7"
    values: dict[str, Any]
    has_structs: bool = (
        False  # Its objects were Arrow's structs, which hold null for a missing key.
    )

    def get(self, column: str) -> Any:
        """The value in a column, however this row's file spells the name."""
        return self.values.get(find_column(self.values, column) or column)

    def is_blank(self) -> bool:
        return all(is_blank(value) for value in self.values.values())


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value == [] or value != value  # pandas writes an empty cell as NaN.


def text_of(cell: Any) -> str:
    """A cell as trimmed text. Of chat messages or content parts, that is their text."""
    if isinstance(cell, list):
        return "\n".join(text_of(item) for item in cell)
    if isinstance(cell, dict) and (cell.keys() & {"content", "text"}):
        return text_of(cell.get("content", cell.get("text")))
    if is_blank(cell):
        return ""
    # A JSON escape can leave half of a surrogate pair, which no tokenizer accepts.
    return str(cell).replace("\r\n", "\n").strip().encode(errors="replace").decode()


@functools.lru_cache(maxsize=4096)
def fold(column: str) -> str:
    """A column's normalized name: `Post Title`, `post_title` and ` post-title ` are the same."""
    return re.sub(r"[\s_-]+", "_", column.strip().casefold())


def find_column(columns: Iterable[str], wanted: str) -> str | None:
    names = list(columns)
    if wanted in names:
        return wanted
    return next((name for name in names if fold(name) == fold(wanted)), None)


def require_column(columns: list[str], wanted: str, file: str, advice: str) -> str:
    if (found := find_column(columns, wanted)) is None:
        listed = ", ".join(name[:40] for name in columns[:20])
        raise InputError(f"{file} has no {wanted} column (found: {listed}). {advice}")
    return found


def choose_column(
    columns: list[str], given: str | None, usual: tuple[str, ...], file: str, flag: str
) -> str | None:
    if given:
        return require_column(columns, given, file, f"Check {flag}.")
    return next((found for name in usual if (found := find_column(columns, name))), None)


def spread(count: int, most: int | None) -> list[int]:
    """Up to `most` of `count` rows, evenly apart, since files are often sorted by class."""
    taken = count if most is None else min(count, most)
    return [i * count // taken for i in range(taken)]
