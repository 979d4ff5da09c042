"""A queue's page: how to join it, its workers, its jobs, and what has just happened."""

from collections.abc import Sequence

from rich.cells import cell_len

from mlxcluster.cluster.telemetry.registry import ACTIVE, Snapshot
from mlxcluster.tui.dashboard.lines import (
    BOLD,
    GREEN,
    GREY,
    ORANGE,
    RED,
    Line,
    fit,
    heading,
    one_line,
    wrap,
)

GAP, NARROWEST = 2, 6
LOG_LINES = 4
_STATES = {"running": GREEN, "online": GREEN, "failed": RED, "gone": GREY, "cancelled": GREY}
_STATES |= {"queued": ORANGE, "silent": ORANGE}


def overview(snapshot: Snapshot, logs: Sequence[Line], width: int, height: int) -> list[Line]:
    """The logs get the room that the tables leave."""
    queue, lines = snapshot["queue"], list[Line]()
    if snapshot["state"] in ACTIVE:
        lines += [[(part, GREY)] for part in wrap(f"To join: {queue['join']}", width)]
    for title in ("workers", "jobs"):
        body = table(queue[title], width) if queue[title][1:] else [[("None yet.", GREY)]]
        lines += [[], heading([(title, BOLD)], width), *body]
    if logs and (room := height - len(lines) - 2) >= LOG_LINES:
        lines += [[], heading([("logs", BOLD)], width), *logs[-room:]]
    return lines


def table(rows: Sequence[Sequence[str]], width: int) -> list[Line]:
    """The first row is the header, and the second column a state. The widest column is cut."""
    texts = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*texts, strict=False)]
    while sum(widths) + GAP * (len(widths) - 1) > width and max(widths) > NARROWEST:
        widths[widths.index(max(widths))] -= 1
    lines = []
    for number, row in enumerate(texts):
        line = Line()
        for column, (text, room) in enumerate(zip(row, widths, strict=False)):
            style = GREY if not number else _STATES.get(text.split(" ")[0], "") * (column == 1)
            line += [*fit([(text, style)], room), (" " * GAP, "")]
        lines.append(line[:-1])
    return lines
