"""CSV and TSV as spreadsheets save them: any common separator, perhaps under a title."""

import csv
import io
import itertools
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

from mlxcluster.data.rows import Row, fold
from mlxcluster.errors import InputError
from mlxcluster.text import read_text

log = logging.getLogger(__name__)

SEPARATORS = ",;\t|"
HEADER_WITHIN_ROWS = 30

Record = tuple[int, list[str]]  # The line it starts on, and its cells.


def read_delimited(path: Path, expected: Collection[str]) -> list[Row]:
    """`expected` are column names that mark the header among the first rows."""
    text = read_text(path)
    separators = "\t" + SEPARATORS if path.suffix.lower() == ".tsv" else SEPARATORS
    if declared := re.match(r'"?sep=(.)"?\n', text, re.IGNORECASE):  # Excel's own hint
        separators, text = declared[1], text[declared.end() - 1 :]
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    separator, (header_line, header) = _find_header(text, separators, {fold(c) for c in expected})
    names = [name.strip() for name in header]
    for name, count in Counter(fold(name) for name in names if name).items():
        if count > 1:
            raise InputError(f"{path}, line {header_line}: two columns are named {name}.")

    rows = []
    for line, cells in _read_strictly(path, text, separator):
        if line <= header_line or [cell.strip() for cell in cells] == names:
            continue  # The header again is what joining two exports leaves.
        if any(cell.strip() for cell in cells[len(names) :]):
            raise InputError(
                f"{path}, line {line}, has {len(cells)} cells under {len(names)} columns. "
                f'Put "double quotes" around text that contains {separator!r}.'
            )
        cells_by_name = itertools.zip_longest(names, cells, fillvalue="")
        rows.append(Row(f"{path}, line {line}", {name: c for name, c in cells_by_name if name}))
    return rows


def _records(text: str, separator: str, *, quoted: bool = True) -> Iterator[Record]:
    reader = csv.reader(
        io.StringIO(text),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        raise csv.Error(line) from None


def _read_strictly(path: Path, text: str, separator: str) -> list[Record]:
    try:
        return list(_records(text, separator))
    except csv.Error as error:
        # Many tools write TSV with no quoting at all, and then quotes are just text.
        if separator == "\t":
            records = list(_records(text, separator, quoted=False))
            if len({len(cells) for _, cells in records}) == 1:
                return records
        raise InputError(
            f"{path}, line {error.args[0]}: a quoted cell is not closed properly. "
            'Inside one, write a quotation mark as "".'
        ) from None


def _find_header(text: str, separators: str, expected: set[str]) -> tuple[str, Record]:
    """The first row to name most expected columns, or else the first of the table's width."""
    best: tuple[tuple[int, bool, int], str, Record] = (-1, False, 0), separators[0], (0, [])
    for separator in separators:
        top: list[Record] = []
        try:
            top.extend(itertools.islice(_records(text, separator), HEADER_WITHIN_ROWS))
        except csv.Error:
            log.debug(f"The rows after {len(top)} do not parse with {separator!r}.")
        widths = [sum(bool(cell.strip()) for cell in cells) for _, cells in top]
        for record, width in zip(top, widths, strict=True):
            named = len(expected & {fold(cell) for cell in record[1]})
            score = named, width > 1, 0 if named else sum(other == width for other in widths)
            if score > best[0]:
                best = score, separator, record
    return best[1], best[2]
