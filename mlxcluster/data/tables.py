"""One file as rows, whatever its format."""

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from mlxcluster.data.delimited import read_delimited
from mlxcluster.data.rows import Row, find_column
from mlxcluster.errors import InputError, first_line
from mlxcluster.text import read_text

SUFFIXES = (".parquet", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")
MAX_FILE_BYTES = 2 << 30

_BETWEEN_VALUES = re.compile(r"[\s\ufeff]*")


def check_size(name: object, size_bytes: int) -> None:
    if size_bytes > MAX_FILE_BYTES:
        raise InputError(f"{name} is over 2 GiB, and data is held in memory. Pass a part of it.")


def read_table(path: Path, expected: Collection[str] = ()) -> list[Row]:
    """The rows that are not blank. `expected` column names tell a header from a title."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES or not path.is_file():
        raise InputError(f"{path} is not a JSONL, JSON, CSV, TSV or Parquet file. Save it as one.")
    try:
        check_size(path, path.stat().st_size)
        if suffix == ".parquet":
            rows = _read_parquet(path)
        elif suffix in (".csv", ".tsv"):
            rows = read_delimited(path, expected)
        else:
            rows = _read_json(path, expected)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    return [row for row in rows if not row.is_blank()]


def _read_parquet(path: Path) -> list[Row]:
    import pyarrow.parquet  # Slow to import, and most runs never need it.

    try:
        return _numbered(path, pyarrow.parquet.read_table(path).to_pylist())
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not valid Parquet: {first_line(error)}.") from error


def _read_json(path: Path, expected: Collection[str]) -> list[Row]:
    """JSON Lines, a list of objects, or such a list under a key: whichever the file holds."""
    values = list(_json_values(path, read_text(path)))
    if len(values) == 1:
        whole = values[0][1]
        if isinstance(whole, list):
            return _numbered(path, whole)
        is_wrapper = isinstance(whole, dict) and not any(find_column(whole, c) for c in expected)
        tables = [key for key in whole if _is_table(whole[key])] if is_wrapper else []
        if len(tables) > 1:
            raise InputError(
                f"{path} holds several tables ({', '.join(tables)}). "
                "Save them in one folder, as train.json, validation.json and test.json."
            )
        if tables:
            return _numbered(path, whole[tables[0]])
    return [_row(f"{path}, line {line}", value) for line, value in values]


def _json_values(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    decoder = json.JSONDecoder(strict=False)
    line, start, end = 1, 0, 0
    while (gap := _BETWEEN_VALUES.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # In JSON Lines, an unclosed row is only noticed on a later line.
            at = line if path.suffix.lower() != ".json" else error.lineno
            near = text[max(start, error.pos - 20) : error.pos + 20]
            raise InputError(
                f"{path}, line {at}, is not valid JSON: {error.msg}, near {near!r}."
            ) from error
        except (RecursionError, ValueError) as error:
            raise InputError(f"{path}, line {line}, cannot be read: {first_line(error)}.") from None
        yield line, value


def _is_table(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(v, dict) for v in value)


def _numbered(path: Path, values: list[Any]) -> list[Row]:
    return [_row(f"{path}, row {number}", value) for number, value in enumerate(values, 1)]


def _row(where: str, value: Any) -> Row:
    if not isinstance(value, dict | None):
        raise InputError(f'{where}, must be an object such as {{"prompt": "..."}}.')
    return Row(where, value or {})
