"""Reports of a queue's jobs and workers. These are the objects that `--json` prints."""

import sqlite3
from collections import Counter
from dataclasses import asdict
from typing import Any

from mlxcluster.jobs.queue.scheduler import Scheduler
from mlxcluster.jobs.spec import OPEN, QUEUED, SUCCEEDED
from mlxcluster.jobs.wire import Message

MAX_RECORDS, MAX_RECORD_BYTES = 1000, 1 << 22


def jobs(scheduler: Scheduler, most: int) -> list[Message]:
    """The unfinished ones before any other, and then the newest. In the order of their ids."""
    query = f"SELECT * FROM jobs ORDER BY state NOT IN {OPEN}, id DESC LIMIT ?"
    with scheduler.changed:
        rows = sorted(scheduler.store.all(query, most), key=lambda row: row["id"])
        return [_job(scheduler, row) for row in rows]


def status(scheduler: Scheduler, job: int) -> Message:
    with scheduler.changed:
        needs = scheduler.outcomes.spec(job).needs
        row = scheduler.store.one("SELECT * FROM jobs WHERE id = ?", job)
        found = _job(scheduler, row)
        found["held_outputs"] = [
            {name: note[name] for name in ("node", "worker", "path")}
            for note in scheduler.held.waiting(job)
        ]
        if found["state"] == QUEUED:
            is_held = scheduler.is_private and not needs.here
            found["reason"] = f"waits for {'`mlxcluster up`' if is_held else needs}."
            verdicts = {} if is_held else scheduler.why_it_waits(job)
            return found | {"placement": verdicts}
        return found | {"placement": row["placement"] or {}}


def workers(scheduler: Scheduler, *, also_gone: bool) -> list[Message]:
    with scheduler.changed:
        capacities, found = {capacity.worker: capacity for capacity in scheduler.capacities()}, []
        for row in scheduler.store.all("SELECT * FROM workers ORDER BY name"):
            if not (capacity := capacities.get(row["id"])) and not also_gone:
                continue
            running = "SELECT DISTINCT job FROM runs WHERE worker = ? ORDER BY job"
            found.append(
                {
                    "name": row["name"],
                    "state": "gone"
                    if not capacity
                    else "online"
                    if capacity.is_online
                    else "silent",
                    "address": row["address"],
                    "resources": row["resources"],
                    "free_cores": capacity.cores if capacity else 0,
                    "free_memory_bytes": capacity.memory_bytes if capacity else 0,
                    "free_gpus": len(capacity.gpus) if capacity else 0,
                    "jobs": [job for (job,) in scheduler.store.all(running, row["id"])],
                    "left_at": row["left_at"],
                }
            )
        return found


def records(scheduler: Scheduler, request: Message) -> tuple[list[Message], bytes]:
    """The next records of one job or one session, up to a limit."""
    with scheduler.changed:
        if "job" in request:
            scheduler.outcomes.spec(request["job"])
            source, value = "records WHERE job = ?", request["job"]
        else:  # CROSS JOIN fixes the order of the loops: the new records are few.
            source = "records CROSS JOIN jobs ON job = jobs.id WHERE session = ?"
            value = request["session"]
        kinds = request.get("kinds") or ["event", "output", "result", "end"]
        query = f"""SELECT records.* FROM {source} AND records.id > ?
            AND kind IN ({", ".join("?" * len(kinds))}) ORDER BY records.id LIMIT {MAX_RECORDS}"""
        found: list[Message] = []
        data = bytearray()
        rows = scheduler.store.rows(query, value, request["after"], *kinds)
        for row in rows:
            if data and len(data) + len(row["data"]) > MAX_RECORD_BYTES:
                break
            head = {name: row[name] for name in ("id", "job", "at", "kind")}
            found.append(row["about"] | head | {"size": len(row["data"])})
            data += row["data"]
        rows.close()
        return found, bytes(data)


def stall(scheduler: Scheduler, request: Message, since: float) -> str | None:
    """The error for a client whose job a full store has blocked after `since`."""
    column, value = ("id", request["job"]) if "job" in request else ("session", request["session"])
    query = (
        f"SELECT job FROM runs JOIN jobs ON job = jobs.id WHERE jobs.{column} = ? AND worker = ?"
    )
    for member in scheduler.pool.members.values():
        if not member.stall or member.stall[0] <= since:
            continue
        if job := scheduler.store.value(query, value, member.id):
            return (
                f"{member.stall[1]} Job {job} waits until then, and loses nothing. Follow it with "
                f"`mlxcluster job logs {job} -f`, or end it with `mlxcluster job cancel {job}`."
            )
    return None


def _job(scheduler: Scheduler, row: sqlite3.Row) -> Message:
    spec, outcome = scheduler.outcomes.spec(row["id"]), row["outcome"] or {}
    groups = scheduler.store.all(
        "SELECT state, workers, count(*), max(attempts) FROM tasks WHERE job = ? GROUP BY 1, 2",
        row["id"],
    )
    states: Counter[str] = Counter()
    for state, _, count, _ in groups:
        states[state] += count
    names: dict[str, Any] = {name: None for _, some, *_ in groups for name in some or ()}
    is_waiting_again = row["state"] in OPEN and set(states) == {QUEUED}
    return {
        "id": row["id"],
        "name": spec.name,
        "state": QUEUED if is_waiting_again else row["state"],
        "command": list(spec.command) or None,
        "needs": asdict(spec.needs),
        "workers": list(names),
        "attempts": max(attempts for *_, attempts in groups),
        "tasks": states.total(),
        "tasks_done": states[SUCCEEDED],
        "exit_code": None if row["state"] in OPEN else outcome["exit_code"],
        "reason": outcome.get("reason"),
        **{name: row[name] for name in ("sender", "submitted_at", "started_at", "ended_at")},
    }
