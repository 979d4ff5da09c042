"""A row of a user's table, which remembers where it came from."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Row:
    where: str  # "posts.csv, line 7"
    values: dict[str, Any]

    def get(self, column: str) -> Any:
        """The value in a column, however this row's file spells the name."""
        return self.values.get(find_column(self.values, column) or column)

    def is_blank(self) -> bool:
        return all(is_blank(value) for value in self.values.values())


def is_blank(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def fold(column: str) -> str:
    """`Post Title`, `post_title` and ` post-title ` are the same column."""
    return re.sub(r"[\s_-]+", "_", column.strip().casefold())


def find_column(columns: Iterable[str], wanted: str) -> str | None:
    names = list(columns)
    if wanted in names:
        return wanted
    return next((name for name in names if fold(name) == fold(wanted)), None)
