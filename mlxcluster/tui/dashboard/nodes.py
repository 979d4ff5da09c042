"""The table with a row per node, and what is known about one of them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from rich.cells import cell_len

from mlxcluster.cluster.telemetry.registry import ACTIVE, Snapshot, is_finite
from mlxcluster.cluster.telemetry.run_state import Row
from mlxcluster.tui.dashboard.lines import BOLD, GREY, ORANGE, RED, Line, fit, one_line
from mlxcluster.tui.dashboard.units import amount, clock, duration, number, percent


def label(row: Row) -> str:
    host = one_line(row.get("host", "?"))
    return host if row["rank"] is None else f"rank {row['rank']} ({host})"


def _backend(row: Row) -> str:
    return one_line(":".join(str(row[key]) for key in ("backend", "device") if row.get(key)) or "-")


def _status(row: Row) -> str:
    is_silent = is_finite(row.get("silent_s")) and row["silent_s"] and row["rank"] is not None
    return f"silent {clock(row['silent_s'])}" if is_silent else one_line(row.get("status", "-"))


class Column(NamedTuple):
    short: str
    title: str
    # It is never narrower, so that the table stands still as values change.
    width: int
    cell: Callable[[Row], str]
    is_text: bool = False


COLUMNS = (
    Column("#", "rank", 1, lambda row: number(row["rank"])),
    Column("host", "host", 6, lambda row: one_line(row.get("host", "-")), is_text=True),
    Column("backend", "backend", 9, _backend, is_text=True),
    Column("status", "status", 10, _status, is_text=True),
    Column("step", "step", 4, lambda row: number(row.get("step"))),
    Column("loss", "loss", 6, lambda row: number(row.get("loss"))),
    Column("grad", "grad norm", 5, lambda row: number(row.get("grad_norm"))),
    Column("tok/s", "tokens/s", 5, lambda row: amount(row.get("tokens_per_s"))),
    Column("sync", "sync/step", 5, lambda row: duration(row.get("sync_s"))),
    Column("net/s", "sent B/s", 5, lambda row: amount(row.get("bytes_per_s"))),
    Column("mem", "memory", 4, lambda row: amount(row.get("memory_bytes"))),
)
_IDLE = Column("idle", "idle", 4, lambda row: percent(row.get("waiting")))
_LAYERS = Column("layers", "layers", 6, lambda row: one_line(row.get("layers") or "-"))
ROOMY = 110


def table(snapshot: Snapshot, cursor: int | None, width: int, height: int) -> list[Line]:
    """A header, and as many rows around the cursor as fit."""
    rows, roomy = snapshot["nodes"], width >= ROOMY
    top = max(0, min((cursor or 0) - (height - 1) // 2, len(rows) - (height - 1)))
    shown, columns = rows[top : top + height - 1], [*COLUMNS, *[_IDLE] * roomy]
    if any(row.get("layers") for row in rows):  # Of a split model, these two matter most.
        columns = [*COLUMNS[:4], _LAYERS, _IDLE, *COLUMNS[4:]]
    if snapshot["state"] not in ACTIVE:
        shown = [r if r["rank"] is None else r | {"status": "ended", "silent_s": 0} for r in shown]
    texts = [[c.title if roomy else c.short for c in columns]]
    texts += [[column.cell(row) for column in columns] for row in shown]
    widths, gap = _widths(columns, texts, width)

    def line(cells: Sequence[str], style: str) -> Line:
        fitted = (
            fit([(text if column.is_text else text.rjust(room), "")], room)
            for column, text, room in zip(columns, cells, widths, strict=False)
        )
        joined = (" " * gap).join("".join(text for text, _ in cell) for cell in fitted)
        return [(text, style) for text, _ in fit([(joined, "")], width)]

    slowest = snapshot["state"] in ACTIVE and (snapshot["slowest"] or {}).get("node")
    lines = [line(texts[0], GREY)]
    for at, (row, cells) in enumerate(zip(shown, texts[1:], strict=True), top):
        style = RED if row["rank"] is None else ORANGE if row["node"] == slowest else ""
        lines.append(line(cells, f"{style} reverse" if at == cursor else style))
    return lines


def _widths(
    columns: Sequence[Column], texts: Sequence[Sequence[str]], width: int
) -> tuple[list[int], int]:
    """Long text is cut first, and then the last columns go. Spare room widens the gaps."""
    widths = [max(c.width, *(cell_len(row[i]) for row in texts)) for i, c in enumerate(columns)]
    while sum(widths) + len(widths) - 1 > width and len(widths) > 1:
        over, longest = max(
            (room - c.width + c.is_text * 4, i)
            for i, (c, room) in enumerate(zip(columns, widths, strict=False))
            if i == 0 or room > c.width
        )
        if longest and over:
            widths[longest] -= 1
        else:
            widths.pop()
    gap = max(1, min(6, (width - sum(widths)) // max(1, len(widths) - 1)))
    spare = width - sum(widths) - gap * (len(widths) - 1)
    return [room + (i >= len(widths) - spare) for i, room in enumerate(widths)], gap


def holdup(snapshot: Snapshot) -> Line:
    """The line that names the straggler."""
    present = {row["node"]: row for row in snapshot["nodes"] if row["rank"] is not None}
    if len(present) < 2 or snapshot["state"] not in ACTIVE:
        return []
    if not (slowest := snapshot["slowest"]) or slowest["node"] not in present:
        return [("No node holds the others up.", GREY)]
    row = present[slowest["node"]]
    why = f"they wait {percent(slowest['others_waiting'])} of the time"
    return [
        (
            f"{label(row)} holds the others up: {_status(row) if row.get('silent_s') else why}",
            ORANGE,
        )
    ]


def details(row: Row) -> list[Line]:
    facts = {column.title: column.cell(row) for column in (*COLUMNS[1:], _IDLE)}
    if row.get("layers"):
        facts[_LAYERS.title] = _LAYERS.cell(row)
    facts["machine's memory"] = f"{percent(row.get('machine_memory'))} in use"
    if isinstance(reported := row.get("reported"), dict):
        facts |= {one_line(name): number(x) for name, x in reported.items() if name not in row}
    room = max(map(len, facts)) + 2
    return [[(name.ljust(room), GREY), (value, BOLD)] for name, value in facts.items()]
