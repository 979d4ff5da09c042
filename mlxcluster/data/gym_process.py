"""The process in which reasoning-gym runs. It answers each line of JSON from `gym.py` with one."""

import faulthandler
import functools
import json
import os
import random
import sys
from typing import Any

import yaml

from mlxcluster.data.gym import ENTRY, PREFIX, TASK
from mlxcluster.errors import InputError, did_you_mean, first_line

USUAL = {"size": 2000, "seed": 0}


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Some tasks print.
    for line in sys.stdin:
        timeout_s, spec, *to_score = json.loads(line)
        answer: dict[str, Any]
        try:
            value = _score(spec, timeout_s, *to_score) if to_score else _rows(spec, timeout_s)
            answer = {"value": value}
        except InputError as error:
            answer = {"error": str(error)}
        except ImportError as error:
            answer = {"error": f"{spec} needs: pip install 'mlxcluster[gym]' ({first_line(error)})"}
        except Exception as error:  # Each task checks its options in its own way.
            answer = {
                "error": f"reasoning-gym cannot make {spec}: {first_line(error)}. Check its "
                "options, which go as in gym:chain_sum:max_terms=3,max_digits=2."
            }
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(answer), file=answers, flush=True)


@functools.cache
def _task(spec: str) -> Any:
    from reasoning_gym.factory import DATASETS, create_dataset

    name, _, options = spec.removeprefix(PREFIX).partition(":")
    if name not in DATASETS:
        raise InputError(f"reasoning-gym has no task {name!r}.{did_you_mean(name, DATASETS)}")
    return create_dataset(name, **USUAL | yaml.safe_load("{" + options.replace("=", ": ") + "}"))


def _rows(spec: str, timeout_s: float) -> list[dict[str, Any]]:
    task, rows = _task(spec), []
    for index in range(len(task)):
        _exit_after(timeout_s)
        random.seed(index)  # list_functions also draws from the global generator.
        entry = task[index]
        row = {"question": entry["question"], "answer": entry["answer"]}
        rows.append(row | {TASK: spec, ENTRY: json.dumps(_tagged(entry), default=str)})
    return rows


def _score(spec: str, timeout_s: float, entry: str, reply: str) -> float:
    from reasoning_gym.utils import extract_answer

    task, problem = _task(spec), json.loads(entry, object_hook=_untagged)
    _exit_after(timeout_s)
    try:
        return float(task.score_answer(extract_answer(reply) or reply.strip(), problem))
    except Exception:  # Some scorers raise on an answer that they cannot parse.
        return 0.0


def _exit_after(seconds: float) -> None:
    """This watchdog needs no lock of Python's."""
    faulthandler.dump_traceback_later(seconds, exit=True)


def _tagged(value: Any) -> Any:
    """For JSON, which would lose tuples and keys that are no text. Scorers compare with those."""
    if isinstance(value, dict):
        return {"dict": [[_tagged(key), _tagged(item)] for key, item in value.items()]}
    if isinstance(value, tuple):
        return {"tuple": [*map(_tagged, value)]}
    if isinstance(value, list):
        return [*map(_tagged, value)]
    return value.tolist() if hasattr(value, "tolist") else value


def _untagged(tagged: dict[str, Any]) -> Any:
    return dict(tagged["dict"]) if "dict" in tagged else tuple(tagged["tuple"])


if __name__ == "__main__":
    main()
