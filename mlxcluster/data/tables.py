"""One file as rows, whatever its format."""

from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from mlxcluster.data.batches import Batch, ReadOptions
from mlxcluster.data.formats import columnar, delimited, excel, json_rows
from mlxcluster.data.rows import Row
from mlxcluster.errors import InputError
from mlxcluster.text import format_suffix

_READERS: dict[str, Callable[[Path, ReadOptions], Iterator[Batch]]] = {
    ".parquet": columnar.read_parquet,
    ".arrow": columnar.read_arrow,
    ".jsonl": json_rows.read,
    ".ndjson": json_rows.read,
    ".json": json_rows.read,
    ".csv": delimited.read,
    ".tsv": delimited.read,
    ".xlsx": excel.read,
}
SUFFIXES = tuple(_READERS)
MAX_FILE_BYTES = 2 << 30


def check_size(name: object, size_bytes: int) -> None:
    """Refuse a file too large to hold in memory. Tables of examples are streamed instead."""
    if size_bytes > MAX_FILE_BYTES:
        raise InputError(f"{name} is over 2 GiB, and data is held in memory. Pass a part of it.")


def read_batches(path: Path, options: ReadOptions) -> Iterator[Batch]:
    reader = _READERS.get(format_suffix(path))
    if reader is None or not path.is_file():
        raise InputError(
            f"{path} is not a JSONL, JSON, CSV, TSV, Excel (.xlsx), Parquet or Arrow file. "
            "Save it as one."
        )
    return reader(path, options)


def read_table(
    path: Path,
    expected: Collection[str] = (),
    *,
    columns: Collection[str] | None = None,
    encoding: str | None = None,
) -> list[Row]:
    """The rows that are not blank, in memory. The arguments are those of a `ReadOptions`."""
    options = ReadOptions(expected, columns, encoding)
    rows, size_bytes = [], 0
    for batch in read_batches(path, options):
        table = batch.to_arrow()
        size_bytes += table.nbytes
        check_size(path, size_bytes)
        for number, values in zip(batch.numbers, batch.origin.values(table), strict=False):
            rows.append(batch.origin.row(number, options.only_wanted(values)))
    return [row for row in rows if not row.is_blank()]
