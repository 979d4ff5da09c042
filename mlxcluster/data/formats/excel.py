"""The one table in an Excel workbook, with each cell as the text that it shows."""

import contextlib
import itertools
import logging
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlxcluster.data.batches import MAX_ROW_BYTES, ArrowBatch, Origin, ReadOptions
from mlxcluster.data.formats import grid
from mlxcluster.data.formats.grid import Record
from mlxcluster.data.formats.number_formats import shown
from mlxcluster.errors import InputError, first_line, warn_once
from mlxcluster.text import open_binary

log = logging.getLogger(__name__)

BATCH_ROWS = 256
# Sheets are streamed, but openpyxl holds the other parts in memory, and with them all the text.
MAX_HELD_BYTES = 16 * MAX_ROW_BYTES
# An XML parser's error is a SyntaxError.
_DAMAGE = (zipfile.BadZipFile, zlib.error, SyntaxError, LookupError, TypeError, ValueError)


def read(path: Path, options: ReadOptions) -> Iterator[ArrowBatch]:
    try:
        with open_binary(path) as binary, contextlib.closing(_open(path, binary)) as book:
            tops = {sheet.title: _top(sheet) for sheet in book.worksheets}
            headers = {t: grid.find_header(top, options.expected) for t, top in tops.items() if top}
            if not headers:
                return
            title = _choose_sheet(path, {title: found[0] for title, found in headers.items()})
            records = _records(book[title])
            blocks = iter(lambda: list(itertools.islice(records, BATCH_ROWS)), [])
            origin = Origin(f"{path}, sheet {title}, row")
            advice = "Give every column a name."
            yield from grid.batches(origin, headers[title][1], blocks, options, advice)
    except _DAMAGE as error:
        raise InputError(
            f"{path} is not a valid Excel workbook ({first_line(error)}). Save it again as .xlsx "
            "with no password, or as CSV."
        ) from error


def _open(path: Path, binary: Any) -> Any:
    import openpyxl  # Slow to import, and most runs never need it.

    if sum(part.file_size for part in zipfile.ZipFile(binary).infolist()) > MAX_HELD_BYTES:
        raise InputError(f"{path} is over {MAX_HELD_BYTES >> 30} GiB unpacked. Save it as CSV.")
    with warnings.catch_warnings():
        # About styles and extensions that openpyxl would drop on saving.
        warnings.simplefilter("ignore")
        return openpyxl.load_workbook(binary, read_only=True, data_only=True, keep_links=False)


def _choose_sheet(path: Path, likeness: dict[str, grid.Likeness]) -> str:
    tables = [title for title in likeness if likeness[title].expected_names] or list(likeness)
    if len(tables) > 1:
        raise InputError(
            f"{path} has several sheets that could be the table ({', '.join(tables)}). Save each "
            "one that you need as its own file, such as train.xlsx and test.xlsx in one folder."
        )
    if others := [title for title in likeness if title != tables[0]]:
        warn_once(
            log,
            f"Of {path}, only the sheet {tables[0]} is read. The others have no column of prompts "
            f"or answers: {', '.join(others)}.",
        )
    return tables[0]


def _top(sheet: Any) -> list[Record]:
    return list(itertools.islice(_records(sheet), grid.HEADER_WITHIN_ROWS))


def _records(sheet: Any) -> Iterator[Record]:
    from openpyxl.utils.escape import unescape

    sheet.reset_dimensions()  # Some writers understate them, which would hide rows.
    for number, row in enumerate(sheet.iter_rows(), 1):
        cells = [unescape(shown(cell.value, cell.number_format or "")) for cell in row]
        if grid.is_filled(cells):
            yield number, [cell.encode(errors="replace").decode() for cell in cells]
