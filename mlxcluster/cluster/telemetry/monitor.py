"""A rank's monitor: it measures its process, exchanges rows on heartbeats, and writes snapshots."""

import contextlib
import json
import numbers
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from mlxcluster.arrays.hardware import device_use
from mlxcluster.cluster.launch.interrupts import interrupt_main
from mlxcluster.cluster.telemetry.registry import (
    IN_RUN_FOLDER,
    RegistryEntry,
    is_finite,
    may_write_snapshot,
    new_holder,
    write_snapshot,
)
from mlxcluster.cluster.telemetry.run_state import MAX_CURVES, Row, RunState
from mlxcluster.errors import PeerLost, first_line

if TYPE_CHECKING:
    from mlxcluster.collectives import Group

TICK_S = 1.0
# Rates and the share of time spent waiting are means over this many ticks.
WINDOW_TICKS = 15
TICKS_PER_COPY = 30
# After this many ticks as a group, a run counts as running even if its script reports nothing.
BEGUN_TICKS = 3
MAX_LINE_CHARS, MAX_NOTE_LOG_CHARS, MAX_UNSENT_LINES = 500, 4000, 100
_IN_THE_ROW = ("status", "step", "loss", "grad_norm", "tokens_per_s")
_UNATTACHED = "this"


class Monitor:
    def __init__(self, name: str, run_id: str, state: str) -> None:
        self.entry, self._holder = RegistryEntry.of(run_id), new_holder()
        self._run_state = RunState(name, run_id, state)
        self._run_state.regroup([_UNATTACHED])
        self._node = _UNATTACHED
        self._row: Row = {"host": socket.gethostname(), "holder": self._holder, "status": state}
        self._group: Group | None = None
        self._process = psutil.Process()
        self._readings: deque[tuple[float, float, int]] = deque(maxlen=WINDOW_TICKS + 1)
        self._waited_before_step_s = 0.0
        self._unsent: deque[tuple[str, str, float]] = deque(maxlen=MAX_UNSENT_LINES)
        self._is_first = self._polls = self._interrupted = False
        self._lock, self._closing = threading.RLock(), threading.Event()
        self._held = contextlib.ExitStack()
        self._thread = threading.Thread(target=self._watch, name="monitor", daemon=True)

    def __enter__(self) -> "Monitor":
        with contextlib.suppress(OSError, NotImplementedError):  # Telemetry must never fail a run.
            self._is_first = self._held.enter_context(self.entry.hold(self._holder))
        self._tick(copy=False)
        self._thread.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._closing.set()
        with self._held:
            self._thread.join(5.0)
            if isinstance(error, SystemExit) and not error.code:
                error = None
            state = "failed" if error else "finished"
            # A script's other ranks may be interrupted before this one has seen the request.
            is_forestalled = isinstance(error, PeerLost) and not self._polls
            if self._is_asked_to_stop() and (self._interrupted or is_forestalled or not error):
                state = "stopped"
            with self._lock:
                self._run_state.state = "stopped" if isinstance(error, KeyboardInterrupt) else state
                if error and self._run_state.state == "failed":
                    self._run_state.error = first_line(error)
            self._publish(copy=True)

    def attach(self, group: "Group", nodes: Sequence[str]) -> None:
        # To ask for the device would load a framework that a script may never use.
        device = {"device": group.device} if group.backend in sys.modules else {}
        with self._lock:
            earlier = self._run_state.forget(self._node)
            for node in self._run_state.members if group is self._group else ():  # It has new ids.
                self._run_state.forget(node)
            self._group, self._node = group, nodes[group.rank]
            self._run_state.regroup(nodes)
            for line in earlier:
                self._run_state.log(self._node, line["text"], line["kind"], line["at"])
            self._row |= {"backend": group.backend, **device}
            self._readings.clear()
            self._waited_before_step_s = group.waited_s
            self._measure()
        group.carry(self)

    def plan(
        self, total_steps: int | None, folder: Path | None, history: Iterable[Mapping[str, Any]]
    ) -> None:
        # Outside the lock, so that a long history does not delay heartbeats.
        earlier = RunState("", "", "")
        for line in history:
            earlier.metrics(line)
        with self._lock:
            self._run_state.total_steps, self._run_state.curves = total_steps, earlier.curves
            self._run_state.folder = str(folder.absolute()) if folder else None
            self._begin()

    def update(self, fields: Mapping[str, Any]) -> None:
        fields = {name: _plain(value) for name, value in fields.items()}
        with self._lock:
            step, before = fields.get("step"), self._row.get("step")
            if self._group and step is not None and step != before:
                waited_s = self._group.waited_s
                steps = max(1, step - before) if is_finite(step) and is_finite(before) else 1
                self._row["sync_s"] = (waited_s - self._waited_before_step_s) / steps
                self._waited_before_step_s = waited_s
            self._row |= fields

    def metrics(self, line: Mapping[str, Any]) -> None:
        with self._lock:
            self._run_state.metrics(line)
            self._begin()
        self.update({name: line[name] for name in ("step", "loss", "grad_norm") if name in line})

    def report(self, values: Mapping[str, Any]) -> None:
        values = {name[:40]: _plain(value) for name, value in values.items()}
        with self._lock:
            if is_finite(values.get("total_steps")):
                self._run_state.total_steps = values.pop("total_steps")
            reported = list((self._row.get("reported", {}) | values).items())[:MAX_CURVES]
            self._row |= {"reported": dict(reported), "reports": self._row.get("reports", 0) + 1}
            self._draw(values)
            self._begin()
        in_the_row = {name: values[name] for name in _IN_THE_ROW if name in values}
        self.update({"step": values["epoch"]} | in_the_row if "epoch" in values else in_the_row)

    def samples(self, records: Iterable[Mapping[str, Any]]) -> None:
        with self._lock:
            self._run_state.samples(records)

    def log(self, text: str, kind: str) -> None:
        with self._lock:
            for line in text.splitlines()[-MAX_UNSENT_LINES:]:
                self._run_state.log(self._node, line[:MAX_LINE_CHARS], kind)
                self._unsent.append((line[:MAX_LINE_CHARS], kind, time.monotonic()))

    def nodes(self) -> list[Row]:
        with self._lock:
            return [self._run_state.rows[node] | {"node": node} for node in self._run_state.members]

    def stop_requested(self) -> bool:
        self._polls = True
        return bool(self._row.get("stop"))

    def write(self) -> bytes:
        """The payload of this heartbeat."""
        with self._lock:
            lines, room = [], MAX_NOTE_LOG_CHARS
            while self._unsent and room > 0:
                text, kind, at = self._unsent.popleft()
                lines.append((text, kind, time.monotonic() - at))  # An age, as clocks differ.
                room -= len(text) + 40
            row = self._row | {"ended": bool(self._group and self._group.closed)}
            note = json.dumps([self._node, row, lines], ensure_ascii=False)
        return note.encode(errors="replace")

    def read(self, rank: int, note: bytes) -> None:
        with contextlib.suppress(ValueError, TypeError, AttributeError), self._lock:
            node, row, lines = json.loads(note)
            if node not in self._run_state.members or node == self._node:
                return
            if row.get("stop"):
                self._row["stop"] = True
            if row.get("reports") != self._run_state.rows[node].get("reports") and self._follows(
                node
            ):
                self._draw(row.get("reported", {}))
                self._begin()
            self._run_state.hear(node, row)
            for text, kind, age_s in lines:
                self._run_state.log(node, str(text), str(kind), time.time() - age_s)

    def _follows(self, node: str) -> bool:
        """Whether to plot that node's values: a script may report on one rank only."""
        rows, members = self._run_state.rows, self._run_state.members
        reporting = (other for other in members if other == node or "reports" in rows[other])
        return "reports" not in self._row and next(reporting) == node

    def _draw(self, values: Mapping[str, Any]) -> None:
        """Add points to the curves, even if a script's steps restart each epoch or are missing."""
        step = values.get("step", values.get("epoch"))
        for name, value in values.items():
            last = (
                self._run_state.curves[name].last_step if name in self._run_state.curves else None
            )
            is_later = is_finite(step) and (last is None or step > last)
            self._run_state.metrics({name: value, "step": step if is_later else (last or 0) + 1})

    def _begin(self) -> None:
        if self._run_state.state == "starting":
            self._run_state.state = "running"
        if self._row["status"] == "starting":
            self._row["status"] = "running"

    def _watch(self) -> None:
        ticks = 0
        while not self._closing.wait(TICK_S):
            self._tick(copy=(ticks := ticks + 1) % TICKS_PER_COPY == 0)

    def _is_asked_to_stop(self) -> bool:
        with contextlib.suppress(OSError):
            if self.entry.is_asked_to_stop:
                self._row["stop"] = True
        return bool(self._row.get("stop"))

    def _tick(self, *, copy: bool) -> None:
        stops = self._is_asked_to_stop()
        use = device_use(self._row.get("device") or "cpu") | {
            "cpu_cores": self._process.cpu_percent() / 100,
            "memory_bytes": self._process.memory_info().rss,
            "machine_memory": psutil.virtual_memory().percent / 100,
        }
        with self._lock:
            self._row |= use
            self._measure()
            # Training reports when it begins. A script may report nothing.
            together = len(self._readings) > BEGUN_TICKS and len(self._run_state.members) > 1
            if together and self._row["status"] == "starting":
                self._begin()
            if stops:
                self._run_state.state = "stopping"
        self._publish(copy=copy)
        if stops and not (self._polls or self._interrupted):
            self._interrupted = True
            interrupt_main()

    def _measure(self) -> None:
        if not self._group:
            return
        self._readings.append((time.monotonic(), self._group.waited_s, self._group.bytes_sent))
        seconds, waited_s, sent = (
            now - then for now, then in zip(self._readings[-1], self._readings[0], strict=True)
        )
        if seconds > 0 and self._group.size > 1:
            self._row |= {"waiting": min(1.0, waited_s / seconds), "bytes_per_s": sent / seconds}

    def _publish(self, *, copy: bool) -> None:
        with self._lock:
            run_state = self._run_state
            run_state.hear(self._node, dict(self._row))
            before_me = run_state.members[: run_state.members.index(self._node)]
            rivals = [
                run_state.rows[n].get("holder", "") for n in before_me if not run_state.silent_s(n)
            ]
        # Of the ranks that share this state folder, the first that is alive and heard writes.
        with contextlib.suppress(OSError):
            if any(map(self.entry.is_held_by, rivals)) or not (self._group or self._is_first):
                return
        with self._lock:
            snapshot = run_state.snapshot()
            # Another side holds the run folder's lease.
            copy = copy and not self._row.get("is_fenced")
        with contextlib.suppress(OSError):
            self.entry.write(snapshot)
        with contextlib.suppress(OSError):
            if (
                copy
                and run_state.folder
                and may_write_snapshot(Path(run_state.folder, IN_RUN_FOLDER))
            ):
                write_snapshot(Path(run_state.folder, IN_RUN_FOLDER), snapshot)


def _plain(value: Any) -> Any:
    """A short value that strict JSON can hold. NaN becomes text."""
    if isinstance(value, numbers.Real):
        value = int(value) if isinstance(value, numbers.Integral) else float(value)
    return value if value is None or is_finite(value) else str(value)[:60]
