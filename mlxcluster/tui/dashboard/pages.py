"""The dashboard's pages, each a function of a snapshot, of where the user is, and of the size."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from mlxcluster.cluster.telemetry.registry import ACTIVE, Snapshot
from mlxcluster.cluster.telemetry.run_state import Row
from mlxcluster.tui.dashboard import episodes, nodes, plots, queue
from mlxcluster.tui.dashboard.lines import (
    BLUE,
    BOLD,
    GREEN,
    GREY,
    ORANGE,
    RED,
    Line,
    beside,
    box,
    fit,
    heading,
    one_line,
    shares,
    spread,
    wrap,
)
from mlxcluster.tui.dashboard.units import clock, number

WIDE = 120
PLOT_WIDTH = 36
_STATES = {"running": GREEN, "finished": BLUE, "failed": RED, "killed": RED}
_KINDS = {"warning": ORANGE, "event": BOLD, "debug": GREY}
_BACK = {"esc": "back", "q": "close"}
_KEYS = {
    "overview": {
        "↑↓": "node",
        "←→": "curves",
        "enter": "details",
        "l": "logs",
        "s": "samples",
        "?": "help",
        "q": "close",
    },
    "queue": {"↑↓": "scroll", "l": "logs", "q": "close"},
    "node": {"↑↓": "node", "l": "its logs", **_BACK},
    "logs": {"↑↓": "scroll", "←→": "node", **_BACK},
    "samples": {"↑↓": "scroll", **_BACK},
    "help": {"↑↓": "scroll", **_BACK},
}
_HELP = {
    "↑ ↓": "Choose a node, or scroll. Also PgUp, PgDn, Home, End and the wheel.",
    "← →": "Show other curves. In the logs, show one node's lines.",
    "enter": "All about the chosen node.",
    "l": "The logs of all nodes, with joins and losses.",
    "s": "The last step's best and worst completion or episode, in full.",
    "q": "Close the dashboard. The run goes on.",
    "ctrl+c": "{ctrl_c}",
    " ": "",
    "sync": "Time per step inside collectives, waiting for others included.",
    "waiting": "The share of the last 15 s spent so. The node that waits far less than the rest "
    "holds them up.",
    "net/s": "Bytes a second that the node sends over mlxcluster's sockets.",
    "mem": "The process's resident memory. A GPU's own is not counted.",
}


@dataclass
class Place:
    """Where the user is. Drawing brings the numbers back into range."""

    page: str = "overview"
    cursor: int = 0
    first_plot: int = 0
    only_node: str | None = None
    # Lines from the top, or in the logs from the end.
    scroll: int = 0


def draw(
    snapshot: Snapshot, place: Place, width: int, height: int, *, quiet_s: float, owns_run: bool
) -> list[Line]:
    """`quiet_s` is the snapshot's age. The terminal that started a run owns it."""
    place.cursor = max(0, min(place.cursor, len(snapshot["nodes"]) - 1))
    inner, room = max(20, width - 2), max(1, height - 2)
    if place.page == "help":
        body = _scrolled(_help(inner, owns_run), place, room)
    elif place.page == "samples":
        body = _scrolled(_whole_samples(snapshot, inner), place, room)
    elif place.page == "logs":
        body = _log_page(snapshot, place, inner, room)
    elif "queue" in snapshot:
        logs = _log_lines(snapshot, snapshot["logs"][-room:])
        body = _scrolled(queue.overview(snapshot, logs, inner, room), place, room)
    elif place.page == "node" and snapshot["nodes"]:
        body = _node_page(snapshot, snapshot["nodes"][place.cursor], inner, room)
    else:
        body = _overview(snapshot, place, inner, room)
    is_queue = "queue" in snapshot and place.page in ("overview", "node")
    keys = [
        piece
        for key, what in _KEYS["queue" if is_queue else place.page].items()
        if key != "s" or snapshot["samples"]
        for piece in [(key, f"{BOLD} {BLUE}"), (f" {what}  ", GREY)]
    ]
    lines = [_title(snapshot, inner, quiet_s), *box(body, room), keys]
    return [[(" ", ""), *fit(line, width - 2)] for line in lines]


def plain(snapshot: Snapshot, width: int = 130) -> str:
    """The dashboard as plain text, for a pipe."""
    curves = snapshot["curves"].items()
    lines = [
        _title(snapshot, width, 0),
        *_outcome(snapshot),
        *(nodes.table(snapshot, None, width, 1 << 16) if snapshot["nodes"] else ()),
        nodes.holdup(snapshot),
        *(queue.overview(snapshot, [], width, 0) if "queue" in snapshot else ()),
        [(f"{one_line(name)} {number(curve['last'])}  ", "") for name, curve in curves],
        *map(_event, snapshot["events"][-10:]),
    ]
    return "\n".join("".join(text for text, _ in line).rstrip() for line in lines if line)


def _title(snapshot: Snapshot, width: int, quiet_s: float) -> Line:
    state, step, total = snapshot["state"], snapshot["step"], snapshot["total_steps"]
    shown, colour = one_line(state), _STATES.get(state, ORANGE)
    if quiet_s and state in ACTIVE:
        shown, colour = f"no news for {clock(quiet_s)}", RED
    left: Line = [(one_line(snapshot["name"]), BOLD), (f"  ● {shown}", colour)]
    lost = sum(row["rank"] is None for row in snapshot["nodes"])
    if (present := len(snapshot["nodes"]) - lost) > 1 or lost:
        left += [
            (f"  {present} node{'s' * (present != 1)}", GREY),
            (f", {lost} lost" * bool(lost), RED),
        ]
    right: Line = []
    if step is not None:
        right.append((f"  step {number(step)}" + (f"/{number(total)}" if total else ""), ""))
    if total and step is not None and width >= WIDE - 2:
        done = round(24 * max(0, min(1, step / total)))
        right += [("  " + "━" * done, BLUE), ("─" * (24 - done), GREY)]
    if (spent_s := snapshot["written_at"] - snapshot["started_at"]) > 0:
        right.append((f"  {clock(spent_s)}", GREY))
    if total and step and snapshot["step_seconds"] and state == "running":
        right.append((f", {clock(min(1e9, (total - step) * snapshot['step_seconds']))} left", GREY))
    return spread(left, right, width)


def _outcome(snapshot: Snapshot) -> list[Line]:
    if snapshot["error"]:
        return [[(one_line(snapshot["error"]), RED)]]
    if snapshot["folder"] and snapshot["state"] not in ACTIVE:
        return [[("Run folder ", GREY), (one_line(snapshot["folder"]), "")]]
    return []


def _overview(snapshot: Snapshot, place: Place, width: int, height: int) -> list[Line]:
    count, wide = len(snapshot["nodes"]), width >= WIDE - 2
    rows = min(count, max(2, (height - 6) * 2 // 5))
    lines = nodes.table(snapshot, place.cursor, width, rows + 1) if count else []
    more: Line = [(f"  ↕ {place.cursor + 1}/{count}", GREY)] if rows < count else []
    if (note := [*_outcome(snapshot), nodes.holdup(snapshot)][0]) or more:
        lines.append(spread(note, more, width))
    gap: list[Line] = [[]] if height >= 30 else []
    events = snapshot["events"]
    if events and not wide:
        lines.append(_event(events[-1]))

    left = height - len(lines)
    band = 0 if left < 9 else 3 if left < 22 else 5 if left < 30 else 7
    panels = []
    if has_samples := bool(snapshot["samples"] and band):
        panels.append(_samples)
    if events and wide and band:
        panels.append(_events)
    left -= band + len(gap) if panels else 0
    if snapshot["curves"] and (plot_height := min(18, left - 2, left * 2 // 3) - len(gap)) >= 4:
        lines += [*gap, *_plots(snapshot, place, width, plot_height)]
    if panels:
        widths = [width] if len(panels) == 1 else [width * 3 // 5, width - width * 3 // 5 - 3]
        drawn = [panel(snapshot, w, band) for panel, w in zip(panels, widths, strict=True)]
        lines += [*gap, *box(beside(drawn, widths), band if has_samples else len(drawn[0]))]
    if (room := height - len(lines) - len(gap) - 1) > 0:
        logs = _log_lines(snapshot, snapshot["logs"][-room:])
        lines += [*gap, heading([("logs", BOLD)], width), *logs]
    return lines


def _plots(snapshot: Snapshot, place: Place, width: int, height: int) -> list[Line]:
    names = plots.names(snapshot["curves"])
    count = max(1, min(len(names), 4, (width + 3) // (PLOT_WIDTH + 3)))
    place.first_plot = max(0, min(place.first_plot, len(names) - count))
    widths = shares(width, count)
    shown = zip(names[place.first_plot :], widths, strict=False)
    return beside([plots.plot(snapshot["curves"], name, w, height) for name, w in shown], widths)


def _ranked(snapshot: Snapshot) -> list[tuple[Line, Row]]:
    names = (("best ", GREEN), ("worst", RED))
    return [
        ([(name, f"{BOLD} {colour}"), (f" {_score(sample)}", colour)], sample)
        for (name, colour), sample in zip(names, snapshot["samples"], strict=False)
    ]


def _score(sample: Row) -> str:
    return f"kl {-sample['reward']:.3f}" if sample.get("is_by_kl") else f"{sample['reward']:+.3f}"


def _samples(snapshot: Snapshot, width: int, height: int) -> list[Line]:
    lines, each = [heading([("completions", BOLD)], width)], (height - 1) // 2
    for title, sample in _ranked(snapshot):
        indent = sum(len(text) for text, _ in title) + 1
        text = episodes.in_brief(sample) if "turns" in sample else sample["completion"]
        parts = wrap(one_line(text[: 2 * width * each]), width - indent)
        parts = (*parts[: each - 1], " ".join(parts[each - 1 :]))
        lines.append([*title, (f" {parts[0]}", "")])
        lines += [[(" " * indent + part, "")] for part in parts[1:] if part]
    return lines


def _whole_samples(snapshot: Snapshot, width: int) -> list[Line]:
    lines: list[Line] = []
    completions = [(title, sample) for title, sample in _ranked(snapshot) if "turns" not in sample]
    for title, sample in _ranked(snapshot):
        if "turns" in sample:
            body = episodes.in_full(sample, width)
        else:
            body = [[(part, "")] for part in wrap(sample["completion"], width)]
        lines += [heading(title, width), *body, []]
    for title, sample in completions:
        lines.append(heading([(f"the {title[0][0].strip()} one's prompt", BOLD)], width))
        lines += [*([(part, GREY)] for part in wrap(sample["prompt"], width)), []]
    return lines or [[("This run has no scored completions.", GREY)]]


def _events(snapshot: Snapshot, width: int, height: int) -> list[Line]:
    records = [event | {"node": None, "kind": ""} for event in snapshot["events"][1 - height :]]
    lines = _log_lines(snapshot | {"nodes": []}, records, width)
    return [heading([("events", BOLD)], width), *lines[1 - height :]]


def _event(event: Row) -> Line:
    return [(_time(event["at"]), GREY), (f" {one_line(event['text'])}", "")]


def _time(at: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(min(max(at, 0), 1e10)))


def _log_lines(snapshot: Snapshot, records: Sequence[Row], wrap_at: int = 0) -> list[Line]:
    tags = {
        row["node"]: f"{number(row['rank'])} {one_line(row.get('host', ''))[:12]}"
        for row in snapshot["nodes"]
    }
    room = max(map(len, tags.values())) if len(tags) > 1 else 0
    lines = []
    for record in records:
        tag = f"{tags.get(record['node'], ''):{room}} " if room else ""
        start: Line = [(f"{_time(record['at'])} ", GREY), (tag, BLUE)]
        indent, text = 9 + len(tag), record["text"]
        for part in wrap(text, wrap_at - indent) if wrap_at else [one_line(text)]:
            lines.append([*start, (part, _KINDS.get(record["kind"], ""))])
            start = [(" " * indent, "")]
    return lines


def _log_page(snapshot: Snapshot, place: Place, width: int, height: int) -> list[Line]:
    if only := next((row for row in snapshot["nodes"] if row["node"] == place.only_node), None):
        records = [record for record in snapshot["logs"] if record["node"] == only["node"]]
    else:
        events = [event | {"node": None, "kind": "event"} for event in snapshot["events"]]
        records = sorted(snapshot["logs"] + events, key=lambda record: record["at"])
    lines = _log_lines(snapshot, records[-(height + place.scroll) :], width)
    place.scroll = max(0, min(place.scroll, len(lines) - (height - 1)))
    title: Line = [(f"logs of {nodes.label(only) if only else 'all nodes'}", BOLD)]
    if place.scroll:
        title.append((f"  ↓ {place.scroll} more", ORANGE))
    shown = lines[: len(lines) - place.scroll][1 - height :]
    return [heading(title, width), *(shown or [[("Nothing yet.", GREY)]])]


def _node_page(snapshot: Snapshot, row: Row, width: int, height: int) -> list[Line]:
    facts = nodes.details(row)
    widths = shares(width, max(1, width // PLOT_WIDTH))
    tall = -(-len(facts) // len(widths))
    lines = [heading([(nodes.label(row), BOLD)], width)]
    lines += beside([facts[i * tall : (i + 1) * tall] for i in range(len(widths))], widths)
    lines += [[], heading([("its logs", BOLD)], width)]
    records = [record for record in snapshot["logs"] if record["node"] == row["node"]]
    room = max(1, height - len(lines))
    return lines + _log_lines(snapshot | {"nodes": []}, records[-room:], width)[-room:]


def _help(width: int, owns_run: bool) -> list[Line]:
    ctrl_c = "Save, and stop the run." if owns_run else "As q. `mlxcluster stop` ends the run."
    lines = [heading([("help", BOLD)], width)]
    for key, text in _HELP.items():
        for at, part in enumerate(wrap(text.format(ctrl_c=ctrl_c), width - 10)):
            lines.append([(("" if at else key).ljust(10), f"{BOLD} {BLUE}"), (part, "")])
    return lines


def _scrolled(lines: list[Line], place: Place, height: int) -> list[Line]:
    place.scroll = max(0, min(place.scroll, len(lines) - height))
    return lines[place.scroll :]
