"""Live telemetry of a run, for the dashboard and for `mlxcluster stop`.

Each rank has a monitor, whose status row and log lines ride on the heartbeats (`monitor.py`). So
every rank holds the whole run's state (`run_state.py`), and one per machine writes snapshots of it
to a folder where other processes find them (`registry.py`). No port is opened for this.

Without an open monitor, the calls here do nothing.
"""

import contextlib
import os
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlxcluster.cluster.launch.awake import staying_awake
from mlxcluster.cluster.telemetry.monitor import Monitor
from mlxcluster.cluster.telemetry.registry import RegistryEntry, Snapshot

if TYPE_CHECKING:
    from mlxcluster.collectives import Group

_open: list[Monitor] = []


@contextlib.contextmanager
def watching(name: str, run_id: str) -> Iterator[None]:
    """Monitor a rank's work. All ranks of a run pass the same id."""
    with staying_awake(), _monitoring(Monitor(name, run_id, "starting")):
        yield


@contextlib.contextmanager
def waiting(name: str, status: str) -> Iterator[None]:
    """Monitor a launcher's wait for nodes or for a job, so that it too can be seen and stopped."""
    monitor = Monitor(name, secrets.token_hex(6), "waiting")
    monitor.update({"status": status})
    try:
        with _monitoring(monitor):
            yield
    finally:
        monitor.entry.remove()


@contextlib.contextmanager
def _monitoring(monitor: Monitor) -> Iterator[None]:
    _open.append(monitor)
    try:
        with monitor:
            yield
    finally:
        _open[:] = [other for other in _open if other is not monitor]


def attach(group: "Group", nodes: Sequence[object] | None = None) -> None:
    """Call this for each new group. `nodes` has an id per rank that survives renumbering."""
    if _open:
        _open[-1].attach(group, [str(node) for node in nodes or range(group.size)])


def plan(
    *,
    total_steps: int | None = None,
    folder: Path | None = None,
    history: Iterable[Mapping[str, Any]] = (),
) -> None:
    """Call this when training begins or moves to another folder. Curves restart from `history`."""
    if _open:
        _open[-1].plan(total_steps, folder, history)


def update(**fields: Any) -> None:
    """Set fields of this rank's row: status, step, loss, grad_norm, tokens_per_s or device."""
    if _open:
        _open[-1].update(fields)


def metrics(line: Mapping[str, Any]) -> None:
    """A line of metrics.jsonl."""
    if _open:
        _open[-1].metrics(line)


def report(values: Mapping[str, Any]) -> None:
    """What a script passed to `mlxcluster.report`, as Python's own numbers."""
    if _open:
        _open[-1].report(values)


def samples(records: Iterable[Mapping[str, Any]]) -> None:
    """A step's lines of rollouts.jsonl. Those without a completion and a reward are skipped."""
    if _open:
        _open[-1].samples(records)


def event(text: str) -> None:
    """A join, a loss or a takeover. It is shown once, however many ranks report it."""
    log(text, "event")


def log(text: str, kind: str = "info") -> None:
    if _open:
        _open[-1].log(text, kind)


def nodes() -> list[dict[str, Any]]:
    """Each rank's row, as last heard."""
    return _open[-1].nodes() if _open else []


def stop_requested() -> bool:
    """Ranks learn of a stop at different times. One that never polls this is interrupted."""
    return _open[-1].stop_requested() if _open else False


def snapshot(run_id: str) -> Snapshot | None:
    return RegistryEntry.of(run_id).read()


def while_waiting() -> Snapshot | None:
    """This process's own snapshot, inside `waiting`."""
    return next((monitor.entry.read() for monitor in _open[-1:]), None)


def request_stop(run_id: str) -> None:
    RegistryEntry.of(run_id).request_stop()


if hasattr(os, "register_at_fork"):  # A DataLoader's worker must not report as its rank.
    os.register_at_fork(after_in_child=_open.clear)
