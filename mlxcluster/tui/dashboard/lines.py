"""Lines of styled text, fitted to terminal cells. Nothing in them is ever read as markup."""

import functools
from collections.abc import Sequence
from typing import TypeAlias

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from mlxcluster.tui.progress import harmless

# Pieces of text, each with its style as rich spells it.
Line: TypeAlias = list[tuple[str, str]]

# The terminal keeps its own background and text colour. These read on both white and black.
BLUE, GREEN, ORANGE, RED, GREY = (f"color({number})" for number in (32, 28, 166, 160, 244))
BOLD = "bold"
GAP = 3  # Between panels.
_MEASURER = Console()


def one_line(text: object) -> str:
    printable = str(text).encode(errors="replace").decode().replace("\t", " ")
    return harmless(printable).replace("\n", " ⏎ ")


def width_of(line: Line) -> int:
    return sum(cell_len(text) for text, _ in line)


def fit(line: Line, width: int) -> Line:
    """Exactly that wide: padded, or cut with an ellipsis."""
    if (spare := width - width_of(line)) >= 0:
        return [*line, (" " * spare, "")]
    kept, room = Line(), width - 1
    for text, style in line:
        if (cells := cell_len(text)) > room:
            return [*kept, (set_cell_size(text, room) + "…", style)] if room >= 0 else []
        kept.append((text, style))
        room -= cells
    return kept


def spread(left: Line, right: Line, width: int) -> Line:
    return fit([*fit(left, max(0, width - width_of(right))), *right], width)


def heading(title: Line, width: int) -> Line:
    rest = width - width_of(title) - 1
    return fit([*title, (" " + "─" * rest if rest > 0 else "", GREY)], width)


def box(lines: Sequence[Line], height: int) -> list[Line]:
    """Exactly that high."""
    return [*lines[: max(0, height)], *([] for _ in range(height - len(lines)))]


def shares(width: int, count: int) -> list[int]:
    each, extra = divmod(width - GAP * (count - 1), count)
    return [each + (number < extra) for number in range(count)]


def beside(panels: Sequence[Sequence[Line]], widths: Sequence[int]) -> list[Line]:
    height = max(map(len, panels))
    return [
        [
            piece
            for line, width in zip(row, widths, strict=True)
            for piece in [(" " * GAP, ""), *fit(line, width)]
        ][1:]
        for row in zip(*(box(panel, height) for panel in panels), strict=True)
    ]


@functools.lru_cache(maxsize=1024)
def wrap(text: str, width: int) -> tuple[str, ...]:
    safe = Text("\n".join(map(one_line, text.split("\n"))))
    return tuple(line.plain.rstrip() for line in safe.wrap(_MEASURER, max(width, 2)))
