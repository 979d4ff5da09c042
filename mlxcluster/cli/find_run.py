"""Finding the run that `dashboard` or `stop` means."""

import os
from pathlib import Path
from typing import Protocol

from mlxcluster.cluster.telemetry import registry
from mlxcluster.cluster.telemetry.registry import RegistryEntry, Snapshot
from mlxcluster.errors import InputError
from mlxcluster.paths import user_path

CODE_HELP = "For a run on machines that this one has not paired with. By default MLXCLUSTER_CODE."


class Run(Protocol):
    def snapshot(self) -> Snapshot | None: ...
    def stop(self) -> None: ...
    def close(self) -> None: ...


class LocalRun:
    """A run that this machine takes part in, or did."""

    def __init__(self, entry: RegistryEntry) -> None:
        self._entry = entry
        self._name = (entry.read() or {}).get("name")

    def snapshot(self) -> Snapshot | None:
        if not self._entry.path.exists():  # A wait for nodes is over, and the run may have begun.
            successors = (entry for entry, now in registry.live_runs() if now["name"] == self._name)
            self._entry = next(successors, self._entry)
        return self._entry.read()

    def stop(self) -> None:
        try:
            self._entry.request_stop()
        except OSError as error:
            raise InputError(f"Cannot write to {self._entry.path}: {error.strerror}.") from error

    def close(self) -> None:
        """Nothing to release."""


def live_here(asked: str | None) -> LocalRun | None:
    """A running local run, by name, id or run folder. With none of them, the only one."""
    found = [(entry, now) for entry, now in registry.live_runs() if _is_meant(now, asked)]
    if len(found) > 1:
        options = "".join(
            f"\n  {now['id']}  {now['name']}, {now['state']}  {now['folder'] or ''}".rstrip()
            for _, now in found
        )
        raise InputError(f"Several runs are live here. Name one by its id or its folder:{options}")
    return LocalRun(found[0][0]) if found else None


def ended_here(asked: str | None) -> LocalRun | None:
    """The latest matching run that has ended on this machine."""
    for entry in registry.entries():
        if (last := entry.read()) and _is_meant(last, asked):
            return LocalRun(entry)
    return None


def nearby(asked: str | None, code: str | None) -> Run | None:
    """A run on other machines, by its name, its id or HOST:PORT."""
    if not asked or os.sep in asked:
        return None
    from mlxcluster.cluster.telemetry.remote import reach  # zeroconf is slow to import.

    return reach(asked, code or os.environ.get("MLXCLUSTER_CODE") or None)


def run_folder(asked: str | None) -> Path | None:
    """The run folder at that path, which may also be one of its checkpoints or files."""
    path = user_path(asked or "")
    if not (asked and os.path.exists(path)):  # noqa: PTH110  (Path's raises for a long name)
        return None
    for folder in (path, path.parent):
        if any((folder / name).is_file() for name in ("metrics.jsonl", registry.IN_RUN_FOLDER)):
            return folder
    return None


def _is_meant(snapshot: Snapshot, asked: str | None) -> bool:
    if not asked or asked.lower() in (snapshot["name"].lower(), snapshot["id"].lower()):
        return True
    folder = run_folder(asked) or user_path(asked)
    return bool(snapshot["folder"]) and Path(snapshot["folder"]).resolve() == folder.resolve()
