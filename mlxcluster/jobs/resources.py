"""Detecting this machine's cores, memory, GPUs and frameworks.

Each framework is imported in a subprocess, since a broken one may crash. That takes seconds, so the
result is cached until the machine or its Python changes.
"""

import contextlib
import importlib.util
import json
import os
import platform
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import psutil

from mlxcluster import units
from mlxcluster.cluster.launch.spec import usable_cores
from mlxcluster.jobs import state_folder
from mlxcluster.jobs.spec import WorkerSettings
from mlxcluster.paths import NEUTRAL_FOLDER

FRAMEWORKS = ("mlx", "numpy", "torch")
PROBE_S = 120.0


@dataclass(frozen=True, kw_only=True)
class Resources:
    host: str
    system: str
    cores: int
    memory_bytes: int
    metal: bool = False
    mps: bool = False
    # Each has a name and memory_bytes.
    cuda: Sequence[Mapping[str, Any]] = ()
    # Versions of those that import, and the errors of those that are installed and do not.
    frameworks: Mapping[str, str] = field(default_factory=dict)
    broken: Mapping[str, str] = field(default_factory=dict)

    @property
    def gpus(self) -> int:
        return len(self.cuda) or int(self.metal or self.mps)

    def has(self, accelerator: str) -> bool:
        kinds = {"metal": self.metal, "mps": self.mps, "cuda": self.cuda, "gpu": self.gpus}
        return bool(kinds.get(accelerator, True))

    def accelerators(self) -> str:
        apple = [kind for kind in ("metal", "mps") if self.has(kind)]
        return ", ".join([*apple, *[f"{len(self.cuda)} x cuda"] * bool(self.cuda)]) or "-"

    def limited(self, offer: WorkerSettings) -> "Resources":
        memory = offer.memory and units.parse_size(offer.memory, "--memory")
        cores = self.cores if offer.cores is None else offer.cores
        return replace(self, cores=cores, memory_bytes=memory or self.memory_bytes)


def hardware() -> Resources:
    """All that is known without importing a framework."""
    return Resources(
        host=socket.gethostname(),
        system=f"{platform.system()} {platform.machine()}",
        cores=usable_cores(),
        memory_bytes=psutil.virtual_memory().total,
    )


def detect(*, afresh: bool = False) -> Resources:
    installed = {name: spec for name in FRAMEWORKS if (spec := importlib.util.find_spec(name))}
    folders = [path for x in installed.values() for path in x.submodule_search_locations or ()]
    key = [sys.executable, round(psutil.boot_time(), -2), os.environ.get("CUDA_VISIBLE_DEVICES")]
    key += [[path, Path(path).stat().st_mtime] for path in folders if Path(path).exists()]
    kept = state_folder() / "resources.json"
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        if not afresh and (stored := json.loads(kept.read_bytes()))["key"] == key:
            return replace(hardware(), **stored["found"])
    found: dict[str, Any] = {"frameworks": {}, "broken": {}}
    with ThreadPoolExecutor() as pool:
        for name, facts in zip(installed, pool.map(_probe, installed), strict=True):
            if "error" in facts:
                found["broken"][name] = facts["error"]
            else:
                found["frameworks"][name] = facts.pop("version")
                found |= facts
    if not found["broken"]:  # Not cached otherwise, since the fix may not change the key.
        with contextlib.suppress(OSError):
            kept.write_text(json.dumps({"key": key, "found": found}), "utf-8")
    return replace(hardware(), **found)


def _probe(name: str) -> dict[str, Any]:
    command = [sys.executable, "-m", "mlxcluster.jobs.probe", name]
    try:
        done = subprocess.run(
            command, capture_output=True, timeout=PROBE_S, cwd=NEUTRAL_FOLDER, check=False
        )
    except subprocess.TimeoutExpired:
        return {"error": f"its import took over {PROBE_S:g} s"}
    if done.returncode == 0 and done.stdout.strip():
        return json.loads(done.stdout.splitlines()[-1])
    last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:300]
    return {"error": last or f"its import ended the process, with code {done.returncode}"}
