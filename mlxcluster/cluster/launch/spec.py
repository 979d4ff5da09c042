"""The launch spec, which our own launchers give each rank in its environment.

Its private folder is a small key-value store. Rank 0 publishes its address there, and a rank that
fails publishes its exit report.
"""

import functools
import hashlib
import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from mlxcluster import disk

VARIABLE = "MLXCLUSTER_LAUNCH_SPEC"
THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def run_id(secret: str) -> str:
    return hashlib.sha256(f"run id {secret}".encode()).hexdigest()[:12]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_threads(cores: int) -> dict[str, str]:
    """The libraries' own variables outrank OMP_NUM_THREADS, so they must follow a user's."""
    return dict.fromkeys(THREAD_VARIABLES, os.environ.get("OMP_NUM_THREADS") or str(max(1, cores)))


@dataclass(frozen=True, kw_only=True)
class LaunchSpec:
    rank: int
    size: int
    # None where other launchers start the other machines' ranks. Then MASTER_ADDR joins them.
    secret: str | None
    folder: str
    local_rank: int
    local_size: int
    # The backend and perhaps the device, as in --local.
    entry: str = ""
    # Addresses of rank 0 that its own interfaces may not show.
    leader_hosts: tuple[str, ...] = ()
    # For JACCL, from MLX's hostfile: each rank's RDMA device to each other.
    rdma: Any = None
    # The rest is for -n, where each node has an agent and a folder for the job.
    job_folder: str | None = None
    name: str | None = None
    lead: bool = False
    # For a node that joined, where it fetches a model's shards: see holders.py.
    holders: dict[str, Any] | None = None
    # For a node that joins a running job: see elastic/contacts.py.
    contacts: dict[str, Any] | None = None

    @staticmethod
    @functools.cache
    def take() -> "LaunchSpec | None":
        """This process's spec, if our launcher started it. Its own children do not inherit it."""
        text = os.environ.pop(VARIABLE, None)
        return LaunchSpec(**json.loads(text)) if text else None

    def environment(self) -> dict[str, str]:
        """For the rank's process. A machine's ranks share its cores evenly."""
        threads = default_threads(usable_cores() // self.local_size)
        return {**threads, **os.environ, VARIABLE: json.dumps(asdict(self))}

    def launcher_lock(self) -> FileLock:
        """The launcher holds this lock, and its ranks stop when it is released."""
        return FileLock(Path(self.folder, "launcher.lock"))

    def publish(self, topic: str, value: Any) -> None:
        disk.write_json(self._path(topic), value)

    def read(self, topic: str) -> Any:
        path = self._path(topic)
        return json.loads(path.read_text(encoding="utf-8")) if path.exists() else None

    def topics(self) -> list[str]:
        """In the order in which they were published."""
        paths = sorted(Path(self.folder).glob("*.json"), key=lambda path: path.stat().st_mtime_ns)
        return [path.stem for path in paths]

    def _path(self, topic: str) -> Path:
        return Path(self.folder, f"{topic}.json")
