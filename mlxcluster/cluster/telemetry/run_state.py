"""A run's rows, curves and logs, in bounded memory and with no I/O."""

import math
import statistics
import time
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from mlxcluster.cluster.telemetry.registry import FORMAT, Snapshot, is_finite
from mlxcluster.cluster.telemetry.turns import turns_of

Row: TypeAlias = dict[str, Any]

MAX_POINTS, MAX_CURVES, MAX_EVENTS, MAX_LOST = 240, 16, 100, 16
# Shared evenly, so that a chatty node does not push out the others' lines.
MAX_LOG_LINES, MIN_LINES_PER_NODE = 400, 20
MAX_SAMPLE_CHARS = 2000
MAX_TURNS = 100
SILENT_S = 3.0
# Reports of the same text within this time are one event.
SAME_EVENT_S = 3.0
# A rank is a straggler if the others' share of time spent waiting exceeds its own by this much.
HOLDS_UP_SHARE = 0.2
_ALWAYS_DRAWN = ("loss", "reward", "val_loss", "val_reward", "val_accuracy")


class Curve:
    """A metric over steps. Past `MAX_POINTS`, neighbouring points merge into their mean."""

    def __init__(self) -> None:
        self.last_step, self.last = -math.inf, math.nan
        self._width = 1
        self._buckets: list[list[float]] = []  # Count, last step, sum.

    def add(self, step: float, value: float) -> None:
        if step <= self.last_step:  # A step that was redone.
            return
        self.last_step, self.last = step, value
        if not self._buckets or self._buckets[-1][0] >= self._width:
            if len(self._buckets) == MAX_POINTS:
                pairs = zip(self._buckets[::2], self._buckets[1::2], strict=True)
                self._buckets = [[a[0] + b[0], b[1], a[2] + b[2]] for a, b in pairs]
                self._width *= 2
            self._buckets.append([0, step, 0.0])
        count, _, total = self._buckets[-1]
        self._buckets[-1] = [count + 1, step, total + value]

    def stored(self) -> dict[str, Any]:
        values = [total / count for count, _, total in self._buckets]
        return {"last": self.last, "steps": [b[1] for b in self._buckets], "values": values}


@dataclass
class RunState:
    name: str
    run_id: str
    state: str
    total_steps: int | None = None
    folder: str | None = None
    error: str | None = None
    started_at: float = field(default_factory=time.time)
    members: Sequence[str] = ()  # By rank.
    rows: dict[str, Row] = field(default_factory=dict)
    curves: dict[str, Curve] = field(default_factory=dict)
    _heard_at: dict[str, float] = field(default_factory=dict)
    _logs: dict[str, deque[Row]] = field(default_factory=dict)
    _events: deque[Row] = field(default_factory=lambda: deque(maxlen=MAX_EVENTS))
    _samples: list[Row] = field(default_factory=list)
    _seconds: deque[float] = field(default_factory=lambda: deque(maxlen=10))

    def regroup(self, members: Sequence[str]) -> None:
        self.members = members
        for node in [node for node in self.rows if node not in members][:-MAX_LOST]:
            self.forget(node)
        for node in members:
            self.hear(node, self.rows.get(node, {"status": "joining"}))

    def forget(self, node: str) -> list[Row]:
        """Returns its log lines."""
        self.rows.pop(node, None)
        self._heard_at.pop(node, None)
        return list(self._logs.pop(node, ()))

    def hear(self, node: str, row: Row) -> None:
        self.rows[node], self._heard_at[node] = row, time.monotonic()

    def silent_s(self, node: str) -> float:
        """0 for a node that is heard as often as it should be."""
        quiet_s = time.monotonic() - self._heard_at[node]
        return quiet_s if quiet_s > SILENT_S and not self.rows[node].get("ended") else 0.0

    def log(self, node: str, text: str, kind: str, at: float | None = None) -> None:
        now = at or time.time()
        if kind == "event":
            if not any(e["text"] == text and now - e["at"] < SAME_EVENT_S for e in self._events):
                self._events.append({"at": now, "text": text})
            return
        lines = self._logs.setdefault(node, deque())
        lines.append({"at": now, "node": node, "kind": kind, "text": text})
        while len(lines) > max(MIN_LINES_PER_NODE, MAX_LOG_LINES // len(self._logs)):
            lines.popleft()

    def metrics(self, line: Mapping[str, Any]) -> None:
        if not is_finite(step := line.get("step")):
            return
        if is_finite(line.get("step_seconds")):
            self._seconds.append(line["step_seconds"])
        for name, value in line.items():
            has_room = name in self.curves or name in _ALWAYS_DRAWN or len(self.curves) < MAX_CURVES
            if name not in ("step", "epoch") and has_room and is_finite(value):
                if name not in self.curves:
                    self.curves[name] = Curve()
                self.curves[name].add(step or 0, value)

    def samples(self, records: Iterable[Mapping[str, Any]]) -> None:
        records = [_rewarded(record) for record in records if "completion" in record]
        if scored := [record for record in records if is_finite(record.get("reward"))]:
            scored.sort(key=lambda record: -record["reward"])
            self._samples = [
                {
                    "reward": record["reward"],
                    "prompt": str(record.get("prompt", ""))[:MAX_SAMPLE_CHARS],
                    "completion": str(record["completion"])[:MAX_SAMPLE_CHARS],
                    **({"is_by_kl": True} if "kl" in record else {}),
                    **_episode(record),
                }
                for record in (scored[0], scored[-1])
            ]

    def snapshot(self) -> Snapshot:
        nodes = [
            self.rows[node] | {"node": node, "rank": rank, "silent_s": self.silent_s(node)}
            for rank, node in enumerate(self.members)
        ]
        lost = [
            row | {"node": node, "rank": None, "status": "lost"}
            for node, row in self.rows.items()
            if node not in self.members
        ]
        steps: list[Any] = [row["step"] for row in nodes if is_finite(row.get("step"))]
        return {
            "format": FORMAT,
            "id": self.run_id,
            "name": self.name,
            "state": self.state,
            "error": self.error,
            "folder": self.folder,
            "started_at": self.started_at,
            "written_at": time.time(),
            "step": max(steps, default=None),
            "total_steps": self.total_steps,
            "step_seconds": statistics.fmean(self._seconds) if self._seconds else None,
            "nodes": nodes + lost,
            "slowest": _slowest(nodes),
            "curves": {name: curve.stored() for name, curve in self.curves.items()},
            "samples": self._samples,
            "events": list(self._events),
            "logs": sorted((x for xs in self._logs.values() for x in xs), key=lambda x: x["at"]),
        }


def _rewarded(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """In distillation, a completion is as good as it is near the teacher."""
    return {**record, "reward": -record["kl"]} if is_finite(record.get("kl")) else record


def _slowest(nodes: Sequence[Row]) -> Row | None:
    """The straggler: a silent rank, or else the one that waits least."""
    timed = [row for row in nodes if is_finite(row.get("waiting"))]
    if len(timed) < 2:
        return None
    last, *others = sorted(timed, key=lambda row: (-row["silent_s"], row["waiting"]))
    share = statistics.median(row["waiting"] for row in others)
    if last["silent_s"] or share - last["waiting"] > HOLDS_UP_SHARE:
        return {"node": last["node"], "others_waiting": share}
    return None


def _episode(record: Mapping[str, Any]) -> Row:
    """Its prompt and its turns. A long one loses its middle, and a long turn its end."""
    if "ended" not in record:
        return {}
    found = {"asked": list(turns_of(record["prompt"])), "turns": list(turns_of(record["messages"]))}
    for turns in found.values():
        if (left_out := len(turns) - MAX_TURNS) > 0:
            note = {"role": "…", "text": f"{left_out} more in rollouts.jsonl"}
            turns[MAX_TURNS // 2 : -MAX_TURNS // 2] = [note]
        for turn in turns:
            if len(turn["text"]) > MAX_SAMPLE_CHARS:
                turn["text"] = turn["text"][:MAX_SAMPLE_CHARS] + "…"
    return found | {"ended": record["ended"]}
