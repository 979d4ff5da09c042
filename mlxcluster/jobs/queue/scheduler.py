"""Assigning jobs to workers and handling their messages, with no I/O but the store.

Each change is one transaction, and orders go out only once it has committed. Each of a worker's
messages has a sequence number, which is stored with its effect. So after a crash of either side,
the two can work out exactly what ran, and nothing takes effect twice.
"""

import contextlib
import itertools
import json
import logging
import secrets
import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict

from mlxcluster import units
from mlxcluster.errors import InputError
from mlxcluster.jobs.queue import placement, reserve
from mlxcluster.jobs.queue.held import Held
from mlxcluster.jobs.queue.outcomes import Outcomes
from mlxcluster.jobs.queue.placement import Capacity
from mlxcluster.jobs.queue.pool import Member, WorkerLink, WorkerPool, leader_address
from mlxcluster.jobs.queue.secret_store import SecretStore
from mlxcluster.jobs.queue.store import Store
from mlxcluster.jobs.spec import CANCELLED, FAILED, OPEN, QUEUED, RUNNING, Spec
from mlxcluster.jobs.wire import Message

log = logging.getLogger(__name__)

# How long a job waits when the workers that could run it have gone.
STRANDED_S = 600.0
# Below the ephemeral range.
MASTER_PORTS = range(20000, 30000)
LISTING = -1

# Jobs with the fewest running tasks go first, so that a long map blocks nobody. Then the oldest.
_WAITING = f"""
    SELECT id FROM jobs WHERE state IN {OPEN} AND outcome IS NULL
    AND EXISTS (SELECT 1 FROM tasks WHERE job = jobs.id AND state = '{QUEUED}')
    ORDER BY (SELECT count(*) FROM runs WHERE job = jobs.id), id
"""
_NEXT_TASK = f"SELECT * FROM tasks WHERE job = ? AND state = '{QUEUED}' ORDER BY number LIMIT 1"


class Scheduler:
    def __init__(self, store: Store, *, is_private: bool = False) -> None:
        """A private queue leaves alone the jobs that wait for `up` to come back."""
        self.store, self.pool, self.is_private = store, WorkerPool(store), is_private
        self.outcomes = Outcomes(store, self.pool)
        self.held = Held(store, self.pool, self.outcomes)
        self._secrets = SecretStore(store.folder / "secrets")
        self._drop_secrets(self._secrets.jobs)
        self.changed = threading.Condition()
        self._stranded_at: dict[int, float] = {}
        self.pool.recall(only_own=is_private)
        self.tick()

    def capacities(self) -> list[Capacity]:
        capacities = self.pool.idle_capacities()
        for run in self.store.all("SELECT job, worker, gpus FROM runs"):
            if capacity := capacities.get(run["worker"]):
                capacity.take(self.outcomes.spec(run["job"]).needs, run["gpus"])
        return list(capacities.values())

    def unfinished(self) -> list[int]:
        """Those that are this queue's to finish."""
        with self.changed:
            return self._ours(f"SELECT id FROM jobs WHERE state IN {OPEN}")

    def why_it_waits(self, job: int) -> dict[str, str]:
        needs, capacities = self.outcomes.spec(job).needs, self.capacities()
        verdicts = placement.explain(needs, capacities)
        free = placement.candidates(needs, capacities)
        for other in itertools.takewhile(lambda x: x != job, self._ours(_WAITING)):
            if not (free := [capacity for capacity in free if not capacity.not_now(needs)]):
                break
            placement.claim(self.outcomes.spec(other).needs, capacities)
            verdicts |= {x.name: f"is kept for job {other}" for x in free if x.not_now(needs)}
        return verdicts

    def check(self, spec: Spec) -> None:
        with self.changed:
            if why := placement.refusal(spec.needs, self.capacities()):
                hint = "\nNo queue is running. `mlxcluster up` starts one that others can join."
                raise InputError(why + hint * self.is_private)
            self.store.reserve.require(0, reserve.NEW_JOBS)

    def submit(self, request: Message, spec: Spec, calls: Sequence[bytes]) -> int:
        with self._changing(durable=True):
            store, origin = self.store, {x: request[x] for x in ("key", "session", "sender")}
            if known := store.value("SELECT id FROM jobs WHERE key = ?", request["key"]):
                return known
            self.check(spec)
            listing = json.dumps(request["listing"]).encode()
            store.reserve.require(_room_for(listing, *calls), reserve.NEW_JOBS)
            facts = {"state": QUEUED, "submitted_at": time.time()}
            job = store.insert("jobs", spec=asdict(SecretStore.public(spec)), **origin, **facts)
            self._secrets.keep(job, spec)
            for number, data in enumerate([listing, *calls], LISTING):
                store.insert("parcels", job=job, number=number, data=data)
            for number in range(len(calls) or 1):
                store.insert("tasks", job=job, number=number, state=QUEUED)
            self.outcomes.event(job, f"was submitted from {request['sender']}.")
            self._place()
            if spec.command and store.one(_NEXT_TASK, job):
                verdicts = self.why_it_waits(job).items()
                why = "; ".join(f"{name} {verdict}" for name, verdict in verdicts)
                self.outcomes.event(job, f"waits for {spec.needs}: {why}.", is_notable=True)
            return job

    def cancel(self, job: int) -> None:
        with self._changing():
            self.outcomes.spec(job)
            self.outcomes.decide(job, CANCELLED, {"reason": "was cancelled.", "exit_code": 130})
            self._place()

    def connect(self, hello: Message, line: WorkerLink) -> Member:
        """Admit a worker, and reconcile the runs that it has with those that it was given."""
        with self._changing():
            is_back = hello["worker"] in self.pool.members
            member, held = self.pool.admit(hello, line), set(hello["runs"])
            heard = self.store.value("SELECT heard FROM workers WHERE id = ?", member.id)
            self.pool.order(member.id, {"kind": "welcome", "name": member.name, "heard": heard})
            given = self.store.all("SELECT * FROM runs WHERE worker = ?", member.id)
            for run in given:
                if run["id"] not in held:
                    self.outcomes.undelivered(run, member.name)
                elif self.outcomes.is_ending(run):
                    self.outcomes.stop(run)
            for stray in held - {run["id"] for run in given}:
                self.pool.order(member.id, {"kind": "stop", "run": stray})
            for notice in hello.get("held", ()):
                self.held.note(member, notice)
            if not (is_back or member.is_own):
                log.info(f"{member.name} has joined, from {line.address}.")
            self._place()
            return member

    def disconnect(self, member: Member) -> None:
        with self.changed:
            self.pool.hang_up(member)

    def hear(self, member: Member, message: Message, data: bytes = b"") -> None:
        with self._changing():
            if self.pool.members.get(member.id) is not member:
                raise ConnectionResetError("it has called again")
            self.store.update("workers", {"id": member.id}, heard=message["number"])
            outcomes, kind = self.outcomes, message["kind"]
            query = "SELECT * FROM runs WHERE id = ? AND worker = ?"
            if kind == "leaving":
                self._lose(member, "was stopped")
            elif kind == "held":
                self.held.note(member, message)
            elif not (run := self.store.one(query, message["run"], member.id)):
                if kind == "done":
                    self._note_stray(member, message)
            elif data and not self._has_room(run, data):
                if kind == "done":
                    outcomes.end_run(run, member.name, {"reason": "was stopped.", "exit_code": 1})
            elif kind == "output":
                outcomes.output(run, message["stream"], data)
            elif kind == "warning":
                outcomes.event(run["job"], f"on {member.name}: {message['text']}", is_notable=True)
            elif kind == "done":
                outcomes.end_run(run, member.name, message["failure"], data)
                self._place()

    def stall(self, member: Member, why: str) -> None:
        """Tell the waiting clients that the store has no space for this worker's next message."""
        with self.changed:
            if not member.stall:
                log.warning(why)
            member.stall = time.monotonic(), why
            self.changed.notify_all()

    def mark_home(self, note: Message, home: str, listing: Message) -> None:
        with self._changing():
            self.held.mark_home(note, home, listing)

    def tick(self) -> None:
        with self._changing():
            self.store.reserve.refill()
            for member in self.pool.overdue():
                self._lose(member, "ended with the queue" if member.is_own else "was lost")
            capacities, now = self.capacities(), time.monotonic()
            refusals = {
                job: why
                for job in self._ours(_WAITING)
                if (why := placement.refusal(self.outcomes.spec(job).needs, capacities))
            }
            self._stranded_at = {job: self._stranded_at.get(job, now) for job in refusals}
            for job, why in refusals.items():
                if now - self._stranded_at[job] >= STRANDED_S:
                    reason = f"failed after {units.duration(STRANDED_S)} of waiting. {why}"
                    self.outcomes.decide(job, FAILED, {"reason": reason, "exit_code": 1})
            self._place()

    def forget(self, jobs: Sequence[int]) -> None:
        """Delete jobs. Call it inside `Store.cleaning`."""
        for job in jobs:
            self.store.delete_output(job)
            with self._changing():
                self.held.drop_all(job)
                self.store.rows("DELETE FROM jobs WHERE id = ?", job)
                self.outcomes.specs.pop(job, None)

    def _has_room(self, run: sqlite3.Row, data: bytes) -> bool:
        """Raises StoreFull, so that the worker waits. For a job that is ending, returns False."""
        if self.outcomes.is_ending(run):
            return self.store.reserve.make_room(_room_for(data), reserve.OUTPUT)
        self.store.reserve.require(_room_for(data), reserve.OUTPUT)
        return True

    @contextlib.contextmanager
    def _changing(self, *, durable: bool = False) -> Iterator[None]:
        with self.changed:
            self.pool.orders.clear()
            members = dict(self.pool.members)
            try:
                with self.store.transaction(durable=durable):
                    yield
            except BaseException:
                self.pool.members = members
                self.outcomes.specs.clear()  # A job's id may be given out again.
                raise
            for line, message, data in self.pool.orders:
                line.send(message, data)
            self._drop_secrets(self.outcomes.ended)
            self.changed.notify_all()

    def _drop_secrets(self, jobs: Iterable[int]) -> None:
        """Delete the secrets of those jobs that will not run again."""
        query = "SELECT state FROM jobs WHERE id = ?"
        self._secrets.drop(job for job in jobs if self.store.value(query, job) not in OPEN)

    def _ours(self, query: str) -> list[int]:
        jobs = (job for (job,) in self.store.all(query))
        return [job for job in jobs if not self.is_private or self.outcomes.spec(job).needs.here]

    def _place(self) -> None:
        capacities = self.capacities()
        for job in self._ours(_WAITING):
            if not any(capacity.cores > 0 for capacity in capacities):
                return
            needs = self.outcomes.spec(job).needs
            while task := self.store.one(_NEXT_TASK, job):
                if not (chosen := placement.choose(needs, capacities)):
                    placement.claim(needs, capacities)
                    break
                self._start(job, task["number"], task["attempts"] + 1, chosen, capacities)

    def _start(
        self,
        job: int,
        task: int,
        attempt: int,
        chosen: list[Capacity],
        capacities: Sequence[Capacity],
    ) -> None:
        store = self.store
        spec = self.outcomes.spec(job)
        names = [capacity.name for capacity in chosen]
        begun = {"state": RUNNING, "attempts": attempt, "workers": names, "failure": None}
        store.update("tasks", {"job": job, "number": task}, **begun)
        if task == 0:
            why = placement.explain(spec.needs, capacities, chosen)
            store.update("jobs", {"id": job}, state=RUNNING, placement=why)
            if attempt == 1:
                store.update("jobs", {"id": job}, started_at=time.time())
            again = f", as attempt {attempt}" * (attempt > 1)
            self.outcomes.event(job, f"started on {', '.join(names)}{again}.")
        query = "SELECT data FROM parcels WHERE job = ? AND number = ?"
        whole = self._secrets.whole(job, spec)
        order = {"kind": "start", "job": job, "attempt": attempt, "spec": asdict(whole)}
        order |= {"key": store.value("SELECT key FROM jobs WHERE id = ?", job)}
        order |= {"listing": json.loads(store.value(query, job, LISTING))}
        order |= {"secret": secrets.token_hex(32), "port": secrets.choice(MASTER_PORTS)}
        lines = [line for capacity in chosen if (line := self.pool.line(capacity.worker))]
        for node, capacity in enumerate(chosen):
            run, share = secrets.token_hex(8), {"node": node, "gpus": capacity.take(spec.needs)}
            store.insert("runs", id=run, job=job, task=task, worker=capacity.worker, **share)
            own = {"run": run, "leader": leader_address(lines, node), **share}
            self.pool.order(capacity.worker, order | own, store.value(query, job, task) or b"")

    def _lose(self, member: Member, how: str) -> None:
        self.pool.remove(member)
        if not member.is_own:
            log.info(f"{member.name} {how}.")
        failure = {"reason": f"may have run in part, and that worker {how}.", "exit_code": 1}
        while run := self.store.one("SELECT * FROM runs WHERE worker = ?", member.id):
            self.outcomes.end_run(run, member.name, failure)
        self._place()

    def _note_stray(self, member: Member, done: Message) -> None:
        if self.store.value("SELECT 1 FROM jobs WHERE id = ?", done["job"]):
            end = "was stopped" if done["failure"] else "had succeeded, too late to count"
            text = f"had gone on running on {member.name}, which is back. That attempt {end}."
            self.outcomes.event(done["job"], text, is_notable=True)


def _room_for(*data: bytes) -> int:
    """The disk space for data: once in SQLite's log, and once in the database."""
    return 2 * sum(map(len, data))
