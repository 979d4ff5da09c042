"""`mlxcluster dashboard`: look at a run, live or finished. Closing it does not stop the run."""

import contextlib
import signal
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from mlxcluster.cli import find_run
from mlxcluster.cli.terminal import has_screen
from mlxcluster.cluster.telemetry import registry
from mlxcluster.cluster.telemetry.registry import Snapshot
from mlxcluster.cluster.telemetry.run_state import RunState
from mlxcluster.command import Command, Session
from mlxcluster.errors import InputError
from mlxcluster.settings import Settings, setting
from mlxcluster.training.run_folder import METRICS, ROLLOUTS, RunFolder
from mlxcluster.tui.dashboard import pages


@dataclass(frozen=True, kw_only=True)
class DashboardSettings(Settings):
    """Dashboard."""

    run: str | None = setting(
        None,
        "A run's name, id or folder, or HOST:PORT. By default the one that is live here, or "
        "else the last.",
        metavar="NAME|RUN_DIR",
        positional=True,
    )
    code: str | None = setting(None, find_run.CODE_HELP, metavar="CODE")
    no_tui: bool = setting(False, "Print the run's state once, as plain lines. A pipe does too.")


def run(settings: DashboardSettings, session: Session) -> None:
    asked = settings.run
    found: find_run.Run | None = find_run.live_here(asked)
    if not found and (folder := find_run.run_folder(asked)):
        _show(from_folder(folder), lambda: None, settings)
        return
    found = found or find_run.nearby(asked, settings.code) or find_run.ended_here(asked)
    if not found or not (first := found.snapshot()):
        raise InputError(
            f"There is no run {asked} here, or nearby." if asked else "No run is live here."
        )
    with contextlib.closing(found):
        _show(first, found.snapshot, settings)


def from_folder(path: Path) -> Snapshot:
    """A finished run, from its journals. Its last snapshot, if saved, adds the nodes and logs."""
    run_state, folder, step = RunState(path.resolve().name, "", "ended"), RunFolder(path), None
    latest: list[dict[str, object]] = []
    try:
        for line in folder.read(METRICS):
            run_state.metrics(line)
            step = line["step"] if registry.is_finite(line["step"]) else step
        kept = registry.read_snapshot(path / registry.IN_RUN_FOLDER)
        for record in () if kept else folder.read(ROLLOUTS):
            if latest and latest[0]["step"] != record["step"]:
                latest = []
            latest.append(record)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
    run_state.samples(latest)
    recorded = run_state.snapshot()
    if not kept and not recorded["curves"]:
        raise InputError(f"{path / METRICS} has no step yet.")
    whole = registry.as_ended(kept) if kept else recorded | {"started_at": recorded["written_at"]}
    if recorded["curves"]:
        whole |= {"curves": recorded["curves"], "step": step}
    return whole | {"folder": str(path)}


def _show(
    first: Snapshot, poll: Callable[[], Snapshot | None], settings: DashboardSettings
) -> None:
    if settings.no_tui or not has_screen():
        print(pages.plain(first))
        return
    from mlxcluster.tui.dashboard.app import Dashboard  # Textual is slow to import.

    if hasattr(signal, "SIGHUP"):  # With no terminal left, there is none to restore.
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
    Dashboard(first, poll).run()


COMMAND = Command("Show a live or a finished run.", DashboardSettings, run)
