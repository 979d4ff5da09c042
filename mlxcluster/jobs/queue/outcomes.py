"""The state changes of an attempt, its task and its job when one node's run ends."""

import logging
import sqlite3
import time

from mlxcluster import units
from mlxcluster.errors import InputError
from mlxcluster.jobs.queue.pool import WorkerPool
from mlxcluster.jobs.queue.store import Store
from mlxcluster.jobs.spec import CANCELLED, FAILED, OPEN, QUEUED, SUCCEEDED, Spec
from mlxcluster.jobs.wire import Message

log = logging.getLogger(__name__)

MAX_OUTPUT_BYTES = 1 << 28


class Outcomes:
    """For use inside one of the scheduler's transactions."""

    def __init__(self, store: Store, pool: WorkerPool) -> None:
        self._store, self._pool = store, pool
        self.specs: dict[int, Spec] = {}
        # Jobs whose input files can go.
        self.ended: list[int] = []

    def spec(self, job: int) -> Spec:
        if job not in self.specs:
            if not (stored := self._store.value("SELECT spec FROM jobs WHERE id = ?", job)):
                raise InputError(f"There is no job {job}. `mlxcluster job list` shows them.")
            self.specs[job] = Spec.of(stored)
        return self.specs[job]

    def event(self, job: int, text: str, *, is_notable: bool = False) -> None:
        """Record an event. A notable one is shown to whoever waits for the job."""
        self._store.record(job, "event", {"text": f"Job {job} {text}", "is_notable": is_notable})
        log.info(f"Job {job} {text}")

    def output(self, run: sqlite3.Row, stream: int, data: bytes) -> None:
        job = run["job"]
        before = self._store.value("SELECT output_bytes FROM jobs WHERE id = ?", job)
        if before < MAX_OUTPUT_BYTES:
            self._store.update("jobs", {"id": job}, output_bytes=before + len(data))
            self._store.record(job, "output", {"node": run["node"], "stream": stream}, data)
            if before + len(data) >= MAX_OUTPUT_BYTES:
                text = f"has printed {units.size(MAX_OUTPUT_BYTES)}, and the rest is dropped."
                self.event(job, f"{text} Write it under outputs/ instead.", is_notable=True)

    def end_run(
        self, run: sqlite3.Row, worker: str, failure: Message | None, result: bytes = b""
    ) -> None:
        """An attempt fails when any of its nodes does, and is over when all have ended."""
        store, job, number = self._store, run["job"], run["task"]
        store.rows("DELETE FROM runs WHERE id = ?", run["id"])
        task = store.one("SELECT * FROM tasks WHERE job = ? AND number = ?", job, number)
        failure = task["failure"] or (failure and failure | {"worker": worker})
        others = store.all("SELECT * FROM runs WHERE job = ? AND task = ?", job, number)
        if not others:
            self._end_attempt(task, failure, result)
        elif failure and not task["failure"]:
            store.update("tasks", {"job": job, "number": number}, failure=failure)
            for other in others:
                self.stop(other)

    def undelivered(self, run: sqlite3.Row, worker: str) -> None:
        """The start order never arrived. On a single node, that does not count as an attempt."""
        if self.spec(run["job"]).needs.nodes > 1 or self.is_ending(run):
            self.end_run(run, worker, {"reason": "never arrived there.", "exit_code": 1})
            return
        self._store.rows("DELETE FROM runs WHERE id = ?", run["id"])
        again = f"UPDATE tasks SET state = '{QUEUED}', attempts = attempts - 1"
        self._store.rows(f"{again} WHERE job = ? AND number = ?", run["job"], run["task"])

    def decide(self, job: int, state: str, outcome: Message) -> None:
        """End a job early. `outcome` has a `reason`, which continues "Job 7 ...", and a code."""
        if self._store.value("SELECT outcome FROM jobs WHERE id = ?", job):
            return
        self._store.update("jobs", {"id": job}, outcome=outcome | {"state": state})
        self._store.update("tasks", {"job": job, "state": QUEUED}, state=CANCELLED)
        for run in self._store.all("SELECT * FROM runs WHERE job = ?", job):
            if self._pool.line(run["worker"]):
                self.stop(run)
            else:  # It is told to stop if it ever comes back.
                self.end_run(run, "", outcome)
        self._settle(job)

    def is_ending(self, run: sqlite3.Row) -> bool:
        query = """SELECT outcome IS NOT NULL OR failure IS NOT NULL FROM jobs, tasks
            WHERE id = ? AND job = id AND number = ?"""
        return bool(self._store.value(query, run["job"], run["task"]))

    def stop(self, run: sqlite3.Row) -> None:
        self._pool.order(run["worker"], {"kind": "stop", "run": run["id"]})

    def _end_attempt(self, task: sqlite3.Row, failure: Message | None, result: bytes) -> None:
        store, job, number = self._store, task["job"], task["number"]
        spec, key = self.spec(job), {"job": job, "number": number}
        if not failure:
            store.update("tasks", key, state=SUCCEEDED)
            if not spec.command:
                store.record(job, "result", {"task": number}, result)
        elif store.value("SELECT outcome FROM jobs WHERE id = ?", job):
            store.update("tasks", key, state=CANCELLED)
        else:
            is_map = store.value("SELECT 1 FROM tasks WHERE job = ? AND number = 1", job)
            what = f"call {number}" if is_map else "it"
            reason = f"failed on {failure['worker']}: {what} {failure['reason'].rstrip('.')}."
            if task["attempts"] <= spec.retries:
                store.update("tasks", key, state=QUEUED)
                again = f"Attempt {task['attempts'] + 1} of {spec.retries + 1} follows."
                self.event(job, f"{reason} {again}", is_notable=True)
            else:
                store.update("tasks", key, state=FAILED)
                self.decide(job, FAILED, failure | {"reason": reason})
        self._settle(job)

    def _settle(self, job: int) -> None:
        store = self._store
        row = store.one("SELECT state, outcome FROM jobs WHERE id = ?", job)
        left = f"SELECT 1 FROM tasks WHERE job = ? AND state IN {OPEN} LIMIT 1"
        if row["state"] not in OPEN or store.value(left, job):
            return
        outcome = row["outcome"] or {"state": SUCCEEDED, "reason": "succeeded.", "exit_code": 0}
        ended = {"state": outcome["state"], "outcome": outcome, "ended_at": time.time()}
        store.update("jobs", {"id": job}, **ended)
        store.rows("DELETE FROM parcels WHERE job = ?", job)
        self.event(job, outcome["reason"])
        store.record(job, "end", outcome)
        self.specs.pop(job, None)
        self.ended.append(job)
