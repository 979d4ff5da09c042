"""CSV and TSV as spreadsheets save them: any common separator, perhaps under a title."""

import contextlib
import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mlxcluster.data.batches import MAX_ROW_BYTES, ArrowBatch, Origin, ReadOptions
from mlxcluster.data.formats import grid
from mlxcluster.data.formats.grid import Record
from mlxcluster.data.formats.window import RowTooLong, Window, open_window
from mlxcluster.errors import InputError
from mlxcluster.text import format_suffix

SEPARATORS = ",;\t|"
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\n', re.IGNORECASE)


class BadQuote(InputError):
    pass


@dataclass(frozen=True)
class Dialect:
    separator: str
    is_quoted: bool = True
    is_spaced: bool = False  # As typed by hand: `a, b`. Otherwise a cell keeps its indent.

    def reader(self, lines: list[str]) -> Any:
        return csv.reader(
            lines,
            delimiter=self.separator,
            quoting=csv.QUOTE_MINIMAL if self.is_quoted else csv.QUOTE_NONE,
            skipinitialspace=self.is_spaced,
            strict=True,
        )


def read(path: Path, options: ReadOptions) -> Iterator[ArrowBatch]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    dialect, header = _find_header(path, options)
    if dialect.separator == "\t" and _is_unquoted(path, options, dialect):
        dialect = replace(dialect, is_quoted=False)
    advice = f'Put "double quotes" around text that contains {dialect.separator!r}.'
    blocks = _blocks(path, options, dialect)
    yield from grid.batches(Origin(f"{path}, line"), header, blocks, options, advice)


def _find_header(path: Path, options: ReadOptions) -> tuple[Dialect, Record]:
    with open_window(path, options.encoding) as window:
        hint = _EXCEL_HINT.match(window.text)
    usual = "\t" + SEPARATORS if format_suffix(path) == ".tsv" else SEPARATORS
    found = {}
    for separator in hint[1] if hint else usual:
        top = _top(path, options, Dialect(separator))
        found[separator] = grid.find_header(top, options.expected)
    separator = max(found, key=lambda candidate: found[candidate][0])
    header = found[separator][1]
    later_names = [name for name in header[1][1:] if name.strip()]
    is_spaced = bool(later_names) and all(name.startswith(" ") for name in later_names)
    return Dialect(separator, is_spaced=is_spaced), header


def _top(path: Path, options: ReadOptions, dialect: Dialect) -> list[Record]:
    """The first rows, as far as they parse: the separator may be the wrong one."""
    top: list[Record] = []
    with contextlib.suppress(BadQuote):
        for block in _blocks(path, options, dialect):
            top += block
            if len(top) >= grid.HEADER_WITHIN_ROWS:
                break
    return top[: grid.HEADER_WITHIN_ROWS]


def _is_unquoted(path: Path, options: ReadOptions, dialect: Dialect) -> bool:
    """Many tools write TSV with no quoting at all, and then quotes are just text."""
    try:
        for _ in _blocks(path, options, dialect):
            pass
    except BadQuote:
        blocks = _blocks(path, options, replace(dialect, is_quoted=False))
        return len({len(cells) for block in blocks for _, cells in block}) == 1
    return False


def _blocks(path: Path, options: ReadOptions, dialect: Dialect) -> Iterator[list[Record]]:
    """The rows that are not blank, a window's worth at a time."""
    with open_window(path, options.encoding) as window:
        if hint := _EXCEL_HINT.match(window.text):
            window.advance(hint.end())
        while True:
            records, is_damaged = _parse(window, dialect)
            yield [record for record in records if grid.is_filled(record[1])]
            if is_damaged:
                raise _bad_quote(window)
            if window.at_end:
                return
            try:
                window.extend()
            except RowTooLong:
                if window.text.find("\n", window.start) < 0:
                    raise
                raise _bad_quote(window) from None


def _parse(window: Window, dialect: Dialect) -> tuple[list[Record], bool]:
    """Consume the window's complete rows, and say whether a malformed one follows them."""
    end = len(window.text) if window.at_end else window.text.rfind("\n") + 1
    text = window.text[window.start : end]
    if '"' not in text and not dialect.is_spaced:  # A fast path with the same result.
        rows = [line.split(dialect.separator) for line in text.split("\n")]
        records = list(enumerate(rows, window.line))
        window.advance(window.start + len(text))
        return records, False

    lines = io.StringIO(text).readlines()
    reader, records, used, is_damaged = dialect.reader(lines), [], 0, False
    spaced_quote = dialect.separator + ' "'
    try:
        for cells in reader:
            is_typed = spaced_quote in lines[used] and dialect.is_quoted and _has_loose_quote(cells)
            row = _as_typed(lines[used : reader.line_num], dialect) if is_typed else None
            records.append((window.line + used, row or cells))
            used = reader.line_num
    except csv.Error:
        is_damaged = window.at_end or reader.line_num < len(lines)
    window.advance(window.start + sum(map(len, lines[:used])))
    return records, is_damaged


def _has_loose_quote(cells: list[str]) -> bool:
    return any(cell.startswith(' "') for cell in cells[1:])


def _as_typed(lines: list[str], dialect: Dialect) -> list[str] | None:
    """Detect hand-typed CSV. No program writes `a, "b"`, so that space is not part of the cell."""
    with contextlib.suppress(csv.Error):
        return next(replace(dialect, is_spaced=True).reader(lines))
    return None


def _bad_quote(window: Window) -> BadQuote:
    return BadQuote(
        f"{window.path}, line {window.line}: a quoted cell is not closed properly. "
        'Inside one, write a quotation mark as "".'
    )
