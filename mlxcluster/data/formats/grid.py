"""What CSV and Excel share: rows of text under a header, which may stand below a title."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from mlxcluster.data.batches import ArrowBatch, Origin, ReadOptions, text_table
from mlxcluster.data.rows import fold
from mlxcluster.errors import InputError

HEADER_WITHIN_ROWS = 30

Record = tuple[int, list[str]]  # The line it starts on, and its cells.


class Likeness(NamedTuple):
    """How much a row looks like the header, compared field by field."""

    expected_names: int
    has_several_cells: bool
    rows_as_wide: int


def is_filled(cells: list[str]) -> bool:
    return any(map(str.strip, cells))


def find_header(top: Sequence[Record], expected: Collection[str]) -> tuple[Likeness, Record]:
    """The first row that names the most expected columns, or else the first of full width."""
    names = set(map(fold, expected))
    widths = [sum(bool(cell.strip()) for cell in cells) for _, cells in top]
    best: tuple[Likeness, Record] = Likeness(-1, False, 0), (0, [])
    for record, width in zip(top, widths, strict=True):
        named = len(names & {fold(cell) for cell in record[1] if len(cell) < 200})
        likeness = Likeness(named, width > 1, 0 if named else widths.count(width))
        if likeness > best[0]:
            best = likeness, record
        if named and width > 1 and width == max(widths):
            break  # Below a header of full width, a column's name is just data.
    return best


def batches(
    origin: Origin,
    header: Record,
    blocks: Iterable[list[Record]],
    options: ReadOptions,
    advice: str,
) -> Iterator[ArrowBatch]:
    """`advice` is for a row with more cells than there are columns."""
    header_line, names = header[0], [name.strip() for name in header[1]]
    columns = [name for name in names if name]
    for name, count in Counter(map(fold, columns)).items():
        if count > 1:
            raise InputError(f"{origin.place} {header_line}: two columns are named {name}.")

    def is_header(cells: list[str]) -> bool:
        """Whether a row repeats the header, as happens when two exports are concatenated."""
        return names[0] in cells[0] and [c.lstrip("\ufeff").strip() for c in cells] == names

    def fitted(line: int, cells: list[str]) -> list[str]:
        if is_filled(cells[len(names) :]):
            problem = f"has {len(cells)} cells under {len(names)} columns"
            raise InputError(f"{origin.place} {line}, {problem}. {advice}")
        return (cells + [""] * len(names))[: len(names)]

    for block in blocks:
        records = [
            record for record in block if record[0] > header_line and not is_header(record[1])
        ]
        if not records:
            continue
        rows = [cells if len(cells) == len(names) else fitted(n, cells) for n, cells in records]
        by_name = dict(zip(names, zip(*rows, strict=True), strict=True))
        table = text_table({name: by_name[name] for name in options.wanted(columns)})
        yield ArrowBatch(origin, [line for line, _ in records], columns, table)
