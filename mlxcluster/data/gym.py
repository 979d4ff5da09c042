"""`gym:NAME[:option=value,...]`: problems that reasoning-gym generates and scores."""

import functools
import hashlib
import importlib.metadata
import json
from pathlib import Path
from typing import Any

import yaml

from mlxcluster.data.arithmetic import generated_files
from mlxcluster.data.rows import Row
from mlxcluster.data.source import LONE
from mlxcluster.errors import InputError, did_you_mean, first_line

PREFIX, REWARD = "gym:", "gym"
TASK, ENTRY = "gym_task", "gym_entry"  # Columns.
USUAL = {"size": 2000, "seed": 0}


def files(spec: str) -> dict[str, list[Path]]:
    """One table, which is split as a user's is."""
    task = _task(spec)
    identity = f"{spec} {importlib.metadata.version('reasoning-gym')}"
    name = f"gym-{hashlib.sha256(identity.encode()).hexdigest()[:16]}"

    def rows(split: str) -> list[dict[str, Any]]:
        try:
            return [_row(spec, entry) for entry in task]
        except Exception as error:  # A generator gives up on options that it cannot meet.
            raise _refused(spec, error) from error

    return {LONE: generated_files(name, ["rows"], rows)["rows"]}


def score(row: Row, reply: str) -> float:
    """The task's own score of what is between the last answer tags, or else of the whole reply."""
    task = _task(row.get(TASK))
    from reasoning_gym.utils import extract_answer

    answer = extract_answer(reply) or reply.strip()
    try:
        return float(task.score_answer(answer, json.loads(row.get(ENTRY))))
    except Exception:  # Some scorers raise on an answer that they cannot parse.
        return 0.0


def _row(spec: str, entry: dict[str, Any]) -> dict[str, Any]:
    as_json = json.dumps(entry, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x))
    return {"question": entry["question"], "answer": entry["answer"], TASK: spec, ENTRY: as_json}


@functools.cache
def _task(spec: str) -> Any:
    try:
        from reasoning_gym.factory import DATASETS, create_dataset
    except ImportError as error:
        raise InputError(f"{spec} needs: pip install 'mlxcluster[gym]'") from error
    name, _, options = spec.removeprefix(PREFIX).partition(":")
    if name not in DATASETS:
        raise InputError(f"reasoning-gym has no task {name!r}.{did_you_mean(name, DATASETS)}")
    try:
        given = yaml.safe_load("{" + options.replace("=", ": ") + "}")
        return create_dataset(name, **USUAL | given)
    except Exception as error:  # Each task checks its options in its own way.
        raise _refused(spec, error) from error


def _refused(spec: str, error: Exception) -> InputError:
    return InputError(
        f"reasoning-gym cannot make {spec}: {first_line(error)}. Check its options, which go as "
        "in gym:chain_sum:max_terms=3,max_digits=2."
    )
