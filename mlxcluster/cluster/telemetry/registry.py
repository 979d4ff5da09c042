"""This machine's runs: a folder each, under the state folder's `live/`.

    snapshot.json    replaced about once a second
    PID-xxxx.lock    one per process, held for as long as it takes part
    stop             made by whoever wants the run to save and end

The folders of the last few runs that have ended are kept, to be looked at in the morning.
"""

import contextlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Container, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import NoneType
from typing import Any, TypeAlias

import filelock
import psutil

from mlxcluster import disk
from mlxcluster.cluster.keys import home

FORMAT = 1
KEPT_ENDED = 20
MAX_SNAPSHOT_BYTES = 1 << 23
IN_RUN_FOLDER = "dashboard.json"
ACTIVE = ("waiting", "starting", "running", "stopping")

Snapshot: TypeAlias = dict[str, Any]

# A row's other fields are optional, and hold a number or any text. `float` is any finite number.
_SHAPE = {
    **dict.fromkeys(("id", "name", "state"), str),
    **dict.fromkeys(("error", "folder"), (str, NoneType)),
    **dict.fromkeys(("started_at", "written_at"), float),
    **dict.fromkeys(("step", "total_steps", "step_seconds"), (float, NoneType)),
    "nodes": [{"node": str, "rank": (int, NoneType)}],
    "slowest": ({"node": str, "others_waiting": float}, NoneType),
    "curves": dict,
    "samples": [{"reward": float, "prompt": str, "completion": str}],
    "events": [{"at": float, "text": str}],
    "logs": [{"at": float, "node": str, "kind": str, "text": str}],
}
_TURN_SHAPE = [{"role": str, "text": str}]
_EPISODE_SHAPE = {"asked": _TURN_SHAPE, "turns": _TURN_SHAPE, "ended": str}
_OWN_FILE = re.compile(r"snapshot\.json|stop|[^/]+\.lock")
_QUEUE_SHAPE = {"join": str, "workers": [[str]], "jobs": [[str]]}


@dataclass(frozen=True)
class RegistryEntry:
    path: Path

    @staticmethod
    def of(run_id: str) -> "RegistryEntry":
        return RegistryEntry(_root() / re.sub(r"[^\w-]", "_", run_id)[:100])

    @contextlib.contextmanager
    def hold(self, holder: str) -> Iterator[bool]:
        """Register this process. Yields whether it created the entry."""
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # Logs are private.
        for old in [entry for entry in entries() if not entry.is_live][KEPT_ENDED:]:
            old.remove()
        is_first = False
        with contextlib.suppress(FileExistsError):
            self.path.mkdir()
            is_first = True
        if not self.is_live:
            (self.path / "stop").unlink(missing_ok=True)
        with filelock.FileLock(self.path / f"{holder}.lock", timeout=5, thread_local=False):
            yield is_first

    def is_held_by(self, holder: str) -> bool:
        if not (path := self.path / f"{holder}.lock").exists():
            return False
        try:
            with filelock.FileLock(path, timeout=0.01, poll_interval=0.005):
                return False
        except filelock.Timeout:
            return True
        except OSError:
            return False

    def holders(self) -> Iterator[str]:
        with contextlib.suppress(OSError):
            yield from (p.stem for p in self.path.glob("*.lock") if self.is_held_by(p.stem))

    @property
    def is_live(self) -> bool:
        return any(self.holders())

    def is_under(self, pid: int) -> bool:
        """Whether that process, or one of its descendants, is a rank of this run."""
        for holder in self.holders():
            with contextlib.suppress(psutil.Error, ValueError):
                process = psutil.Process(int(holder.partition("-")[0]))
                if pid in (each.pid for each in (process, *process.parents())):
                    return True
        return False

    def read(self) -> Snapshot | None:
        # Checked first, since a run writes its last snapshot before it unlocks.
        is_live = self.is_live
        found = read_snapshot(self.path / "snapshot.json")
        if found and is_live and found["state"] not in ACTIVE:
            return found | {"state": "stopping"}
        return found if is_live or not found else as_ended(found)

    def write(self, snapshot: Snapshot) -> None:
        write_snapshot(self.path / "snapshot.json", snapshot)

    def request_stop(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            (self.path / "stop").touch()

    @property
    def is_asked_to_stop(self) -> bool:
        return (self.path / "stop").exists()

    def remove(self) -> None:
        """Remove it only if all its files are ours: the user may have a `live/` of their own."""
        names = [name for name in disk.names_in(self.path) if not disk.is_draft(Path(name))]
        if all(_OWN_FILE.fullmatch(name) for name in names):
            shutil.rmtree(self.path, ignore_errors=True)


def new_holder() -> str:
    return f"{os.getpid()}-{secrets.token_hex(4)}"


def entries() -> list[RegistryEntry]:
    """Most recently changed first."""
    found = []
    with contextlib.suppress(OSError):
        for path in _root().iterdir():
            with contextlib.suppress(OSError):
                found.append((path.stat().st_mtime, path))
    return [RegistryEntry(path) for _, path in sorted(found, reverse=True)]


def live_runs() -> list[tuple[RegistryEntry, Snapshot]]:
    return [(entry, now) for entry in entries() if entry.is_live and (now := entry.read())]


def started_by(pid: int, but: Container[str] = ()) -> list[tuple[RegistryEntry, Snapshot]]:
    others = (entry for entry in entries() if entry.path.name not in but)
    return [(entry, now) for entry in others if entry.is_under(pid) and (now := entry.read())]


def as_ended(snapshot: Snapshot) -> Snapshot:
    """For a run whose processes are gone: a state that is still active means that it was killed."""
    return snapshot | {"state": "killed"} if snapshot["state"] in ACTIVE else snapshot


def read_snapshot(path: Path) -> Snapshot | None:
    """None if there is none that this release can show."""
    with contextlib.suppress(OSError, ValueError, RecursionError), path.open("rb") as file:
        return checked(json.loads(file.read(MAX_SNAPSHOT_BYTES)))
    return None


def checked(found: Any) -> Snapshot | None:
    if not isinstance(found, dict) or found.get("format") != FORMAT:
        return None
    if "queue" in found and not _fits(found["queue"], _QUEUE_SHAPE):
        return None
    if not (_fits(found, _SHAPE) and all(map(_is_curve, found["curves"].values()))):
        return None
    episodes = [sample for sample in found["samples"] if "turns" in sample]
    return found if _fits(episodes, [_EPISODE_SHAPE]) else None


def may_write_snapshot(path: Path) -> bool:
    return not disk.has_content(path) or read_snapshot(path) is not None


def write_snapshot(path: Path, snapshot: Snapshot) -> None:
    disk.write_json(path, snapshot, separators=(",", ":"))


def is_finite(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e300


def _fits(value: Any, shape: Any) -> bool:
    if isinstance(shape, dict):
        return isinstance(value, dict) and all(
            key in value and _fits(value[key], part) for key, part in shape.items()
        )
    if isinstance(shape, list):
        return isinstance(value, list) and all(_fits(item, shape[0]) for item in value)
    if isinstance(shape, tuple):
        return any(_fits(value, option) for option in shape)
    return is_finite(value) if shape is float else isinstance(value, shape)


def _is_curve(curve: Any) -> bool:
    if not _fits(curve, {"last": float, "steps": list, "values": list}):
        return False
    steps, values = curve["steps"], curve["values"]
    return len(steps) == len(values) > 0 and all(map(is_finite, steps + values))


def _root() -> Path:
    return home().absolute() / "live"  # A script may change its working folder.
