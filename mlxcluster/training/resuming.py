"""The command that resumes a run, on the machine that has its folder.

A resume takes its ranks from the checkpoint. If some of those may be gone, the command overrides
them.
"""

import contextlib
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlxcluster.cluster.launch.hostfile import read_hostfile
from mlxcluster.errors import InputError
from mlxcluster.paths import expanded
from mlxcluster.user_code import in_process_specs

FIT = "fit"
# With these a node holds only a part, so the run may not fit on fewer.
_SHARDED = ("fsdp", "mp", "pipeline", "ep")


def resume_command(folder: Path, saved: Mapping[str, Any], ranks: int, steps: int | None) -> str:
    """`saved` is the run's config.yaml, `ranks` how many are left, and `steps` a new total."""
    # A model or a reward that was passed from Python cannot be named on the command line.
    total = f", steps={steps}" if steps else ""
    if saved.get("algo") == FIT:
        return f"the same call of mlxcluster.fit, with out={str(folder)!r}, resume=True{total}"
    if in_process_specs(saved):
        return f"the same call of mlxcluster.train, with resume_checkpoint={str(folder)!r}{total}"
    typed = f"./{folder}" if str(folder)[0] in "-~" else str(folder)
    flags = [*_placement(saved, ranks), *(["--steps", str(steps)] if steps else [])]
    return shlex.join(["mlxcluster", "train", "-r", typed, *flags])


def _placement(saved: Mapping[str, Any], ranks: int) -> list[str]:
    if nodes := saved.get("nodes"):  # With --nodes 1 it starts at once, and others may join.
        needed = str(ranks if saved.get("parallel") in _SHARDED else 1)
        return ["-n", needed] if needed != nodes else []
    if hostfile := saved.get("hostfile"):
        with contextlib.suppress(InputError):
            if len(read_hostfile(expanded(hostfile))) == ranks:
                return []
        return ["--local", "1"]
    return []
