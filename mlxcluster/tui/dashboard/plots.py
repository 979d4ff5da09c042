"""Curves in braille, whose cells have two dots across and four down."""

import itertools
from collections.abc import Mapping
from typing import Any

from mlxcluster.tui.dashboard.lines import BLUE, BOLD, GREY, ORANGE, Line, heading, one_line, spread
from mlxcluster.tui.dashboard.units import number

Curves = Mapping[str, Any]

_OF_LEARNING = ("reward", "kl", "loss", "accuracy", "margin")
_FIRST = (*_OF_LEARNING, "completion_tokens", "grad_norm", "step_seconds")
_DOTS = ((0x01, 0x02, 0x04, 0x40), (0x08, 0x10, 0x20, 0x80))  # By column, then row.
_BLANK = 0x2800


def names(curves: Curves) -> list[str]:
    """One per plot, the usual ones first. A held-out curve shares its training curve's."""
    found = dict.fromkeys(name.removeprefix("val_") for name in curves)
    return sorted(found, key=lambda name: _FIRST.index(name) if name in _FIRST else len(_FIRST))


def plot(curves: Curves, name: str, width: int, height: int) -> list[Line]:
    """A heading, the curve with its held-out values as dots, and the range of steps."""
    trained, held_out = curves.get(name), curves.get(f"val_{name}")
    title: Line = [(one_line(name), BOLD)]
    if trained:
        title.append((f" {number(trained['last'])}", BLUE))
    if held_out:
        title.append((f" ● held out {number(held_out['last'])}", ORANGE))
    both = [curve for curve in (trained, held_out) if curve]
    first, last = min(min(c["steps"]) for c in both), max(max(c["steps"]) for c in both)
    low, high = min(min(c["values"]) for c in both), max(max(c["values"]) for c in both)
    rows = height - 2
    labels = {0: number(high), rows - 1: number(low)} if high > low else {rows // 2: number(low)}
    margin = max(map(len, labels.values()))
    columns = max(1, width - margin - 1)

    def dots(curve: Any) -> list[tuple[int, int]]:
        """Points that fall in one column of dots give their mean."""
        placed: dict[int, list[float]] = {}
        for step, value in zip(curve["steps"], curve["values"], strict=True):
            x = round((step - first) / (last - first or 1) * (2 * columns - 1))
            placed.setdefault(x, []).append((high - value) / (high - low) if high > low else 0.5)
        return [(x, round(sum(ys) / len(ys) * (4 * rows - 1))) for x, ys in placed.items()]

    cells = [[0] * columns for _ in range(rows)]
    line = dots(trained) if trained else []
    for (x0, y0), (x1, y1) in itertools.pairwise([*line, *line[-1:]]):
        for i in range(length := max(abs(x1 - x0), abs(y1 - y0), 1)):
            x, y = x0 + round((x1 - x0) * i / length), y0 + round((y1 - y0) * i / length)
            cells[y // 4][x // 2] |= _DOTS[x % 2][y % 4]
    drawn = [[chr(_BLANK + bits) if bits else " " for bits in row] for row in cells]
    for x, y in dots(held_out) if held_out else ():
        drawn[y // 4][x // 2] = "●"

    lines = [heading(title, width)]
    for y, row in enumerate(drawn):
        axis = labels.get(y, "").rjust(margin) + ("┤" if y in labels else "│")
        runs = itertools.groupby(row, "●".__eq__)
        lines.append([(axis, GREY), *(("".join(r), ORANGE if dot else BLUE) for dot, r in runs)])
    left = " " * (margin + 1) + number(first)
    return [*lines, spread([(left, GREY)], [(f"step {number(last)}", GREY)], width)]
