"""Jobs and workers as rows of text under a header, for the commands and the dashboard alike."""

import time
from collections.abc import Sequence

from mlxcluster import units
from mlxcluster.jobs.resources import Resources
from mlxcluster.jobs.wire import Message

Table = list[list[str]]


def jobs(found: Sequence[Message]) -> Table:
    rows = [["Id", "State", "Name", "Workers", "Took", "Age"]]
    for job in found:
        age = units.duration(time.time() - job["submitted_at"])
        workers = ", ".join(job["workers"]) or "-"
        rows.append([str(job["id"]), state(job), job["name"], workers, took(job), age])
    return rows


def workers(found: Sequence[Message]) -> Table:
    rows = [["Name", "State", "Free cores", "Free memory", "GPU", "Frameworks", "Jobs"]]
    for worker in found:
        has = Resources(**worker["resources"])
        memory = f"{units.size(worker['free_memory_bytes'])} of {units.size(has.memory_bytes)}"
        rows.append(
            [
                worker["name"],
                worker["state"],
                f"{worker['free_cores']} of {has.cores}",
                memory,
                has.accelerators(),
                ", ".join(name for name in has.frameworks if name != "numpy") or "-",
                ", ".join(map(str, worker["jobs"])) or "-",
            ]
        )
    return rows


def state(job: Message) -> str:
    if job["state"] == "failed" and job["command"]:
        return f"failed ({job['exit_code']})"
    is_partial = job["tasks"] > 1 and job["tasks_done"] < job["tasks"]
    return job["state"] + f" {job['tasks_done']}/{job['tasks']}" * is_partial


def took(job: Message) -> str:
    began = job["started_at"]
    return units.duration((job["ended_at"] or time.time()) - began) if began else "-"
