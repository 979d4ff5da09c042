"""What a queue answers to a paired machine. Each public method is one request."""

import contextlib
import re
import shutil
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlxcluster.cluster.nearby import shipping
from mlxcluster.errors import ClusterError, InputError
from mlxcluster.jobs import files, wire
from mlxcluster.jobs.queue import reports
from mlxcluster.jobs.queue.scheduler import Scheduler
from mlxcluster.jobs.spec import ENDED, OPEN, Spec
from mlxcluster.jobs.wire import Message
from mlxcluster.transport.link import Link

POLL_S, CANCEL_S = 10.0, 25.0
# A folder that no job owns may be that of a submit which is under way.
ORPHAN_S = 86400.0


class Requests:
    """Of one connection. A job's folder has `sent/`, and `ATTEMPT/NODE/outputs/`."""

    def __init__(
        self, link: Link, scheduler: Scheduler, folder: Path, ready: Callable[[bool], None]
    ) -> None:
        """`ready(True)` returns once the queue's own worker has said which frameworks it has."""
        self._link, self._scheduler, self._folder, self._ready = link, scheduler, folder, ready
        self._store = scheduler.store

    def check(self, request: Message, data: bytes) -> None:
        needs = (spec := self._spec(request)).needs
        self._ready(bool(needs.gpus or needs.frameworks))
        self._scheduler.check(spec)
        self._answer(None)

    def submit(self, request: Message, data: bytes) -> None:
        if not re.fullmatch(r"[0-9a-f]{32}", key := request["key"]):
            raise InputError("The job's key is malformed.")
        with self._scheduler.changed:
            job = self._store.value("SELECT id FROM jobs WHERE key = ?", key)
        if not job:
            self._receive(request["listing"], self._folder / key / "sent")
            calls = wire.split(data, request["sizes"])
            job = self._scheduler.submit(request, self._spec(request), calls)
        self._answer(job)

    def jobs(self, request: Message, data: bytes) -> None:
        self._answer(reports.jobs(self._scheduler, request["most"]))

    def status(self, request: Message, data: bytes) -> None:
        self._answer(reports.status(self._scheduler, request["job"]))

    def workers(self, request: Message, data: bytes) -> None:
        self._ready(True)
        self._answer(reports.workers(self._scheduler, also_gone=request["also_gone"]))

    def records(self, request: Message, data: bytes) -> None:
        deadline = time.monotonic() + POLL_S * request["wait"]
        with self._scheduler.changed:
            while not (found := reports.records(self._scheduler, request))[0]:
                if time.monotonic() >= deadline:
                    break
                self._scheduler.changed.wait(POLL_S)
        self._answer(*found)

    def cancel(self, request: Message, data: bytes) -> None:
        """Answers once its processes are gone."""
        scheduler, job = self._scheduler, request["job"]
        scheduler.cancel(job)
        with scheduler.changed:
            query = "SELECT state FROM jobs WHERE id = ?"
            scheduler.changed.wait_for(lambda: self._store.value(query, job) not in OPEN, CANCEL_S)
        self._answer(reports.status(scheduler, job))

    def outputs(self, request: Message, data: bytes) -> None:
        job = reports.status(self._scheduler, request["job"])
        if job["state"] in OPEN:
            raise InputError(f"Job {job['id']} is {job['state']}, and has no outputs yet.")
        last = self._folder_of(job["id"]) / str(job["attempts"])
        parcel = files.merge({int(folder.name): folder for folder in last.glob("[0-9]*")})
        self._answer(parcel.listing())
        shipping.serve(self._link, parcel.files, wire.ANSWER_S)

    def inputs(self, request: Message, data: bytes) -> None:
        """For a worker."""
        sent = self._folder_of(request["job"]) / "sent"
        self._answer(None)
        places = {place: shipping.inside(sent, place) for place in request["places"]}
        shipping.serve(self._link, places, wire.ANSWER_S)

    def deliver(self, request: Message, data: bytes) -> None:
        """From a worker."""
        with self._scheduler.changed:
            run = self._store.one("SELECT job, node FROM runs WHERE id = ?", request["run"])
        if run:
            folder = self._folder_of(run["job"]) / str(int(request["attempt"])) / str(run["node"])
            self._receive(request["listing"], folder)
        self._answer(None)

    def gc(self, request: Message, data: bytes) -> None:
        scheduler, age_s = self._scheduler, request["older_than_s"]
        before = time.time() - age_s
        with scheduler.changed:
            query = (
                f"SELECT id, key, output_bytes FROM jobs WHERE state IN {ENDED} AND ended_at <= ?"
            )
            old = self._store.all(query, before)
            owned = {key for (key,) in self._store.all("SELECT key FROM jobs")}
            if not request["dry_run"]:
                scheduler.forget([job["id"] for job in old])
                self._store.rows("DELETE FROM workers WHERE left_at <= ?", before)
                self._store.shrink()
                for member in scheduler.roster.members.values():
                    if member.line and not member.is_own:
                        member.line.send({"kind": "gc", "older_than_s": age_s}, b"")
        folders = [self._folder / job["key"] for job in old] + [
            folder
            for folder in self._folder.glob("*")
            if folder.name not in owned and folder.stat().st_mtime < time.time() - ORPHAN_S
        ]
        freed = sum(x.stat().st_size for f in folders for x in f.rglob("*") if x.is_file())
        freed += sum(job["output_bytes"] for job in old)
        freed += files.sweep_cache(age_s, dry_run=request["dry_run"])
        for folder in () if request["dry_run"] else folders:
            shutil.rmtree(folder, ignore_errors=True)
        self._answer({"jobs": [job["id"] for job in old], "freed_bytes": freed})

    def _spec(self, request: Message) -> Spec:
        spec = Spec.of(request["spec"])
        here = spec.needs.here or self._scheduler.is_private
        return replace(spec, needs=replace(spec.needs, here=here))

    def _folder_of(self, job: int) -> Path:
        with self._scheduler.changed:
            self._scheduler.ledger.spec(job)
            return self._folder / self._store.value("SELECT key FROM jobs WHERE id = ?", job)

    def _receive(self, listing: Message, folder: Path) -> None:
        with contextlib.ExitStack() as on_error:
            on_error.callback(shutil.rmtree, folder, ignore_errors=True)
            try:
                shipping.unpack(self._link, listing, folder, lambda _: None)
            except OSError as error:
                if error.filename is None:  # The connection, and not the disk.
                    raise
                problem = f"The queue cannot write {error.filename}: {error.strerror}."
                raise ClusterError(problem) from error
            on_error.pop_all()

    def _answer(self, answer: Any, data: bytes = b"") -> None:
        wire.send(self._link, {"answer": answer}, data)


def drop_inputs(scheduler: Scheduler, folder: Path) -> None:
    """Those of the jobs that have ended since the last time."""
    query = f"SELECT key FROM jobs WHERE id = ? AND state IN {ENDED}"
    with scheduler.changed:
        keys = [scheduler.store.value(query, job) for job in scheduler.ledger.ended]
        scheduler.ledger.ended.clear()
    for key in filter(None, keys):
        shutil.rmtree(folder / key / "sent", ignore_errors=True)
