"""`mlxcluster stop`: have a run save and end, and wait until it has."""

import contextlib
import logging
import time
from dataclasses import dataclass
from pathlib import Path

from mlxcluster.cli import find_run
from mlxcluster.cluster.telemetry.registry import ACTIVE, Snapshot
from mlxcluster.command import Command, Session
from mlxcluster.errors import ClusterError, InputError
from mlxcluster.settings import Settings, setting
from mlxcluster.training.checkpoints import LATEST
from mlxcluster.training.run_folder import RunFolder

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class StopSettings(Settings):
    """Stopping."""

    run: str | None = setting(
        None,
        "A run's name, id or folder, or HOST:PORT. By default the one that is live here.",
        metavar="NAME",
        positional=True,
    )
    code: str | None = setting(None, find_run.CODE_HELP, metavar="CODE")
    timeout: float = setting(
        600.0, "How long to wait for it to save and end.", metavar="SECONDS", above=0
    )


def run(settings: StopSettings, session: Session) -> None:
    asked = settings.run
    found = (here := find_run.live_here(asked)) or find_run.nearby(asked, settings.code)
    if not found or not (last := found.snapshot()):
        raise InputError(
            f"No run {asked} is live here, or nearby." if asked else "No run is live here."
        )
    with contextlib.closing(found):
        found.stop()
        log.info(f"Asked {last['name']} to save and stop.")
        last = _await_end(found, last, settings.timeout)
    if last["state"] in ("failed", "killed"):
        why = last["error"] or "its process was killed"
        raise ClusterError(f"{last['name']} ended, but not as asked: {why}.")
    at = "" if last["step"] is None else f", at step {last['step']}"
    summary = {"Finished" if last["state"] == "finished" else "Stopped": last["name"] + at}
    if last["folder"] and not here:
        summary["Saved"] = f"{last['folder']}, on one of its nodes"
    elif last["folder"] and (latest := Path(last["folder"], LATEST)).exists():
        summary |= {"Saved": str(latest), "Next": RunFolder(latest.parent).resume_command()}
    session.display.summary(summary)


def _await_end(found: find_run.Run, last: Snapshot, timeout_s: float) -> Snapshot:
    deadline, run_id = time.monotonic() + timeout_s, last["id"]
    while (now := found.snapshot()) and (last := now)["state"] in ACTIVE:
        if now["id"] != run_id:  # Its last node joined just then.
            run_id = now["id"]
            found.stop()
        if time.monotonic() > deadline:
            raise ClusterError(
                f"{last['name']} has not ended within {timeout_s:g} s (--timeout). The request "
                "stands: it stops once its step is done."
            )
        time.sleep(0.2)
    return last


COMMAND = Command("Have a run save and end.", StopSettings, run)
