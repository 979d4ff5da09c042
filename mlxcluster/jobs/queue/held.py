"""Outputs that stay on a worker, because the queue could not take them or had lost that worker.

Each is a record of the kind `held`, with its worker's notice. Once a client has fetched them, the
record also has their `home`, and their listing as its data.
"""

import json
import sqlite3

from mlxcluster.jobs.queue.outcomes import Outcomes
from mlxcluster.jobs.queue.pool import Member, WorkerPool
from mlxcluster.jobs.queue.store import Store
from mlxcluster.jobs.wire import Message


class Held:
    """Use it under the scheduler's lock, and change it only in a transaction."""

    def __init__(self, store: Store, pool: WorkerPool, outcomes: Outcomes) -> None:
        self._store, self._pool, self._outcomes = store, pool, outcomes

    def note(self, member: Member, notice: Message) -> None:
        """Record a notice. A worker repeats them on each connection, even to another queue."""
        if not (job := self._store.value("SELECT id FROM jobs WHERE key = ?", notice["key"])):
            return
        member.holds.add(run := notice["run"])
        known = [row["about"] for row in self._rows(job) if row["about"]["run"] == run]
        if not known:
            about = {name: notice[name] for name in ("run", "attempt", "node", "path")}
            self._store.record(job, "held", about | {"worker": member.name})
            text = f"has its outputs on {member.name}, in {notice['path']}. {notice['why']}"
            self._outcomes.event(job, text, is_notable=True)
        elif "home" in known[0]:
            self.drop(run)

    def of(self, job: int) -> list[Message]:
        """Those of its last attempt, which is the one that is fetched."""
        last = self._store.value("SELECT max(attempts) FROM tasks WHERE job = ?", job)
        return [
            row["about"] | {"record": row["id"], "listing": json.loads(row["data"] or "null")}
            for row in self._rows(job)
            if row["about"]["attempt"] == last
        ]

    def waiting(self, job: int) -> list[Message]:
        """Those not yet fetched, of which the worker has the only copy."""
        return [note for note in self.of(job) if "home" not in note]

    def holder(self, run: str) -> Member | None:
        members = self._pool.members.values()
        return next((member for member in members if member.line and run in member.holds), None)

    def mark_home(self, note: Message, home: str, listing: Message) -> None:
        record = {"id": note["record"]}
        about = self._store.value("SELECT about FROM records WHERE id = ?", note["record"])
        if about:  # Or gc has removed the job meanwhile.
            data = json.dumps(listing).encode()
            self._store.update("records", record, about=about | {"home": home}, data=data)
        self.drop(note["run"])

    def drop_all(self, job: int) -> None:
        for row in self._rows(job):
            self.drop(row["about"]["run"])

    def drop(self, run: str) -> None:
        if member := self.holder(run):
            self._pool.order(member.id, {"kind": "drop", "run": run})

    def _rows(self, job: int) -> list[sqlite3.Row]:
        return self._store.all("SELECT * FROM records WHERE job = ? AND kind = 'held'", job)
