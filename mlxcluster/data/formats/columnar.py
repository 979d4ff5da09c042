"""Parquet and Arrow's own files. Columns that are not asked for are never decoded."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from mlxcluster.data.batches import BATCH_BYTES, MAX_ROW_BYTES, ArrowBatch, Origin, ReadOptions
from mlxcluster.errors import InputError, first_line
from mlxcluster.text import open_binary

# Kept small: Parquet stores a repeated value once, so rows' decoded size is not known in advance.
ROWS_AT_ONCE = 64
MOST_BATCH_ROWS = 4096


def read_parquet(path: Path, options: ReadOptions) -> Iterator[ArrowBatch]:
    import pyarrow.parquet  # Slow to import, and most runs never need it.

    with open_binary(path) as binary, _explained(path, "Parquet"):
        # By default a whole row group is read at once, and that is often the whole file.
        file = pyarrow.parquet.ParquetFile(binary, buffer_size=BATCH_BYTES, pre_buffer=False)
        columns = file.schema_arrow.names
        wanted = options.wanted(columns)
        parts = file.iter_batches(_rows_at_once(file.metadata), columns=wanted, use_threads=False)
        yield from _batches(path, columns, parts)


def read_arrow(path: Path, options: ReadOptions) -> Iterator[ArrowBatch]:
    import pyarrow.ipc

    with open_binary(path) as binary:
        has_footer = binary.read(6) == b"ARROW1"
    with open_binary(path) as binary, _explained(path, "Arrow"):
        if has_footer:
            reader = pyarrow.ipc.open_file(binary)
            whole = map(reader.get_batch, range(reader.num_record_batches))
        else:
            reader = whole = pyarrow.ipc.open_stream(binary)
        columns = reader.schema.names
        chosen = (batch.select(options.wanted(columns)) for batch in whole)
        parts = (b.slice(i, ROWS_AT_ONCE) for b in chosen for i in range(0, len(b), ROWS_AT_ONCE))
        yield from _batches(path, columns, parts)


def _rows_at_once(metadata: Any) -> int:
    groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
    row_bytes = max((g.total_byte_size // max(g.num_rows, 1) for g in groups), default=0)
    return max(1, min(ROWS_AT_ONCE, 8 * BATCH_BYTES // max(row_bytes, 1)))


def _batches(path: Path, columns: list[str], parts: Iterable[Any]) -> Iterator[ArrowBatch]:
    import pyarrow

    if twice := next((name for name in columns if columns.count(name) > 1), None):
        raise InputError(f"{path}: two columns are named {twice}.")
    first = 1
    for group in _groups(parts):
        table = pyarrow.Table.from_batches(group).combine_chunks()
        table.validate(full=True)
        if table.nbytes > MAX_ROW_BYTES * len(table):
            raise InputError(
                f"{path}, near row {first}, has a row of over {MAX_ROW_BYTES >> 20} MiB. Split it."
            )
        has_json = any("arrow.json" in str(kind) for kind in table.schema.types)
        origin = Origin(f"{path}, row", has_structs=not has_json)
        # Large rows are handed on a few at a time, since each will be copied.
        step = max(1, len(table) * 2 * BATCH_BYTES // max(table.nbytes, 1))
        for start in range(0, len(table), step):
            rows = table.slice(start, min(step, len(table) - start))
            yield ArrowBatch(origin, range(first, first + len(rows)), columns, rows)
            first += len(rows)


def _groups(parts: Iterable[Any]) -> Iterator[list[Any]]:
    group, size_bytes = [], 0
    for part in parts:
        group.append(part)
        size_bytes += part.nbytes
        if size_bytes >= BATCH_BYTES or len(group) * ROWS_AT_ONCE >= MOST_BATCH_ROWS:
            yield group
            group, size_bytes = [], 0
    if group:
        yield group


@contextlib.contextmanager
def _explained(path: Path, kind: str) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not valid {kind}: {first_line(error)}.") from error
