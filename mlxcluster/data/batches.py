"""A batch: a few rows of one file. Files are streamed in batches, so their size does not matter."""

import json
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from mlxcluster.data.rows import Row, fold

BATCH_BYTES = 1 << 17
# Far past any model's context. It bounds the memory that a small compressed file can claim.
MAX_ROW_BYTES = 64 << 20


@dataclass(frozen=True)
class ReadOptions:
    """What to read from a file, and how."""

    expected: Collection[str] = ()  # Likely column names, to tell a header from a title.
    columns: Collection[str] | None = None  # The columns to read, in any spelling. None: all.
    encoding: str | None = None

    def wanted(self, names: Iterable[str]) -> list[str]:
        if self.columns is None:
            return list(names)
        folded = set(map(fold, self.columns))
        return [name for name in names if fold(name) in folded]

    def only_wanted(self, values: dict[str, Any]) -> dict[str, Any]:
        return {name: values[name] for name in self.wanted(values)}


class Batch(Protocol):
    @property
    def origin(self) -> "Origin": ...
    @property
    def numbers(self) -> Sequence[int]:
        """Each row's number, or that of the line on which it starts."""

    @property
    def columns(self) -> list[str]:
        """All columns of these rows, whether read or not."""

    def cells(self, column: str) -> list[Any]:
        """The column's values, with None for a row that lacks it."""

    def to_arrow(self) -> Any:
        """A table that `origin.values` reads."""


@dataclass(frozen=True)
class Origin:
    """Where rows come from, and how they are held in Arrow."""

    place: str  # "posts.csv, line"
    # JSON has no column types, so its rows are held as their own text, which loses nothing.
    is_json: bool = False
    has_structs: bool = False

    def row(self, number: int, values: dict[str, Any]) -> Row:
        return Row(f"{self.place} {number}", values, self.has_structs)

    def values(self, table: Any) -> list[dict[str, Any]]:
        if self.is_json:
            return [json.loads(text, strict=False) for text in table.column(0).to_pylist()]
        columns = zip(*map(to_python, table.columns), strict=True)
        return [dict(zip(table.column_names, cells, strict=True)) for cells in columns]


@dataclass(frozen=True)
class ArrowBatch:
    origin: Origin
    numbers: Sequence[int]
    columns: list[str]
    table: Any

    def cells(self, column: str) -> list[Any]:
        names = self.table.column_names
        spellings = [column] if column in names else ReadOptions(columns=[column]).wanted(names)
        return to_python(self.table[spellings[0]]) if spellings else [None] * len(self.numbers)

    def to_arrow(self) -> Any:
        return self.table


@dataclass(frozen=True)
class JsonBatch:
    origin: Origin
    numbers: Sequence[int]
    columns: list[str]
    objects: Sequence[dict[str, Any]]
    texts: Sequence[str]

    def cells(self, column: str) -> list[Any]:
        if ReadOptions(columns=[column]).wanted(self.columns) in ([], [column]):
            return [values.get(column) for values in self.objects]
        return [Row("", values).get(column) for values in self.objects]

    def to_arrow(self) -> Any:
        return text_table({"json": self.texts})


def columns_of(batches: Iterable[Batch]) -> list[str]:
    return list(dict.fromkeys(name for batch in batches for name in batch.columns))


def text_table(columns: dict[str, Sequence[str]]) -> Any:
    """Built from buffers, since `pyarrow.array` imports pandas, which takes most of a second."""
    import pyarrow  # Slow to import, and many commands read no table.

    def array(texts: Sequence[str]) -> Any:
        encoded = list(map(str.encode, texts))
        offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
        buffers = [None, pyarrow.py_buffer(offsets), pyarrow.py_buffer(b"".join(encoded))]
        return pyarrow.Array.from_buffers(pyarrow.string(), len(texts), buffers)

    return pyarrow.Table.from_arrays([array(texts) for texts in columns.values()], list(columns))


def to_python(column: Any) -> list[Any]:
    cells = column.to_pylist()
    if "arrow.json" not in str(column.type) and "map<" not in str(column.type):
        return cells
    return [_unwrap(cell, column.type) for cell in cells]


def _unwrap(value: Any, kind: Any) -> Any:
    """Arrow gives its JSON type as text, and a map as pairs. Both stand for objects."""
    if value is None:
        return None
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if hasattr(kind, "item_type"):
        return {key: _unwrap(item, kind.item_type) for key, item in value}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_unwrap(item, kind.value_type) for item in value]
    if isinstance(value, dict):
        return {field.name: _unwrap(value[field.name], field.type) for field in kind}
    return value
