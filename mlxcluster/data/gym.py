"""`gym:NAME[:option=value,...]`: problems that reasoning-gym generates and scores.

It runs in a process of its own, for two reasons. Some tasks iterate over sets, so all machines make
the same problems only under one hash seed. And some scorers evaluate the answer, where `9**9**9`
would never return.
"""

import functools
import hashlib
import importlib.metadata
import json
import logging
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from mlxcluster.data.arithmetic import generated_files
from mlxcluster.data.rows import Row
from mlxcluster.data.source import LONE
from mlxcluster.errors import InputError
from mlxcluster.paths import NEUTRAL_FOLDER

log = logging.getLogger(__name__)

PREFIX, REWARD = "gym:", "gym"
TASK, ENTRY = "gym_task", "gym_entry"  # Columns.
TIMEOUT_S = 30.0  # To make one problem, or to score one answer.


def files(spec: str) -> dict[str, list[Path]]:
    """One table, which is split as a user's is."""
    identity = json.dumps([spec, _version()])
    name = f"gym-{hashlib.sha256(identity.encode()).hexdigest()[:16]}"

    def rows(split: str) -> list[dict[str, Any]]:
        if (found := _ask(spec)) is None:
            raise InputError(
                f"reasoning-gym made no problem of {spec} in {TIMEOUT_S:g} s. Try other options."
            )
        return found

    return {LONE: generated_files(name, ["rows"], rows)["rows"]}


def score(row: Row, reply: str) -> float:
    """The task's own score of what is between the last answer tags, or else of the whole reply."""
    if (found := _ask(row.get(TASK), row.get(ENTRY), reply)) is None:
        log.warning(f"reasoning-gym did not finish scoring an answer to {row.where}. It counts 0.")
    return found or 0.0


def _version() -> str:
    try:
        return importlib.metadata.version("reasoning-gym")
    except importlib.metadata.PackageNotFoundError:
        raise InputError(f"{PREFIX}NAME needs: pip install 'mlxcluster[gym]'") from None


def _ask(*request: str) -> Any:
    """None if the process ended over it."""
    process = _process()
    assert process.stdin and process.stdout
    print(json.dumps([TIMEOUT_S, *request]), file=process.stdin, flush=True)
    if not (line := process.stdout.readline()):
        _process.cache_clear()
        process.communicate()
        return None
    answer = json.loads(line)
    if "error" in answer:
        raise InputError(answer["error"])
    return answer["value"]


@functools.cache
def _process() -> "subprocess.Popen[str]":
    """It ends when its input does."""
    return subprocess.Popen(
        [sys.executable, "-m", "mlxcluster.data.gym_process"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        cwd=NEUTRAL_FOLDER,
        env=os.environ | {"PYTHONHASHSEED": "0"},
        start_new_session=True,  # After Ctrl-C, the step is still to be scored.
    )
