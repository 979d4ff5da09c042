"""The requests that a queue answers. Each public method is one."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlxcluster import disk
from mlxcluster.cluster.shipping import transfer
from mlxcluster.errors import ClusterError, InputError
from mlxcluster.jobs import wire
from mlxcluster.jobs.queue import cleaning, reports
from mlxcluster.jobs.queue.fetching import Callbacks, Fetch
from mlxcluster.jobs.queue.reserve import HOW_TO_FREE
from mlxcluster.jobs.queue.scheduler import Scheduler
from mlxcluster.jobs.spec import OPEN, Spec
from mlxcluster.jobs.wire import Message
from mlxcluster.transport.link import Link

POLL_S, CANCEL_S = 10.0, 25.0


class Requests:
    """One connection's handlers. A job's folder has `sent/`, and `ATTEMPT/NODE/outputs/`."""

    def __init__(
        self,
        link: Link,
        scheduler: Scheduler,
        callbacks: Callbacks,
        folder: Path,
        ready: Callable[[bool], None],
    ) -> None:
        """`ready(True)` returns once the queue's own worker has said which frameworks it has."""
        self._link, self._scheduler, self._folder, self._ready = link, scheduler, folder, ready
        self._store, self._callbacks = scheduler.store, callbacks

    def check(self, request: Message, data: bytes) -> None:
        needs = (spec := self._spec(request)).needs
        self._ready(bool(needs.gpus or needs.frameworks))
        self._scheduler.check(spec)
        self._answer(None)

    def submit(self, request: Message, data: bytes) -> None:
        if not cleaning.KEY.fullmatch(key := request["key"]):
            raise InputError("The job's key is malformed.")
        with self._scheduler.changed:
            job = self._store.value("SELECT id FROM jobs WHERE key = ?", key)
        if not job:
            calls = wire.split(data, request["sizes"])
            with _storing(), disk.draft_in(self._folder) as draft:
                transfer.unpack(self._link, request["listing"], draft / "sent", lambda _: None)
                job = self._accept(request, calls, draft)
        self._answer(job)

    def jobs(self, request: Message, data: bytes) -> None:
        self._answer(reports.jobs(self._scheduler, request["most"]))

    def status(self, request: Message, data: bytes) -> None:
        self._answer(reports.status(self._scheduler, request["job"]))

    def workers(self, request: Message, data: bytes) -> None:
        self._ready(True)
        self._answer(reports.workers(self._scheduler, also_gone=request["also_gone"]))

    def records(self, request: Message, data: bytes) -> None:
        deadline = (began := time.monotonic()) + POLL_S * request["wait"]
        with self._scheduler.changed:
            while not (found := reports.records(self._scheduler, request))[0]:
                if time.monotonic() >= deadline:
                    break
                if problem := reports.stall(self._scheduler, request, began):
                    raise ClusterError(problem)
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
        fetch = Fetch(self._scheduler, self._callbacks, job["id"], last)
        fetch.serve(self._link, job["state"], request["home"])
        self._answer(None)

    def hand_over(self, request: Message, data: bytes) -> None:
        """A worker's callback for a fetch."""
        self._callbacks.answer(request["nonce"], self._link)

    def inputs(self, request: Message, data: bytes) -> None:
        """A worker downloads a job's files."""
        sent = self._folder_of(request["job"]) / "sent"
        self._answer(None)
        places = {place: transfer.inside(sent, place) for place in request["places"]}
        transfer.serve(self._link, places, wire.ANSWER_S)

    def deliver(self, request: Message, data: bytes) -> None:
        """A worker uploads outputs, even of an ended run, and keeps them until this is answered."""
        with self._scheduler.changed:
            key = self._store.value("SELECT key FROM jobs WHERE key = ?", request["key"])
        if not key:
            raise ClusterError("The queue no longer has that job.")
        folder = self._folder / key / str(int(request["attempt"])) / str(int(request["node"]))
        if not folder.exists():
            with _storing(), disk.draft_in(self._folder) as draft:
                transfer.download(self._link, request["listing"], draft)
                with transfer.writing(folder):
                    folder.parent.mkdir(parents=True, exist_ok=True)
                    draft.rename(folder)
        self._answer(None)

    def gc(self, request: Message, data: bytes) -> None:
        how = {name: request[name] for name in ("dry_run", "held")}
        self._answer(cleaning.gc(self._scheduler, self._folder, request["older_than_s"], **how))

    def _spec(self, request: Message) -> Spec:
        spec = Spec.of(request["spec"])
        here = spec.needs.here or self._scheduler.is_private
        return replace(spec, needs=replace(spec.needs, here=here))

    def _folder_of(self, job: int) -> Path:
        with self._scheduler.changed:
            self._scheduler.outcomes.spec(job)
            return self._folder / self._store.value("SELECT key FROM jobs WHERE id = ?", job)

    def _accept(self, request: Message, calls: list[bytes], draft: Path) -> int:
        """The job's files are in place before it can start, and only if it is accepted."""
        folder = self._folder / request["key"]
        if not draft.exists() or folder.exists():
            return self._scheduler.submit(request, self._spec(request), calls)
        with transfer.writing(folder):
            draft.rename(folder)
        try:
            return self._scheduler.submit(request, self._spec(request), calls)
        except BaseException:
            folder.rename(draft)
            raise

    def _answer(self, answer: Any, data: bytes = b"") -> None:
        wire.send(self._link, {"answer": answer}, data)


@contextlib.contextmanager
def _storing() -> Iterator[None]:
    try:
        yield
    except transfer.CannotStore as error:
        raise ClusterError(f"The queue cannot take the files. {error} {HOW_TO_FREE}") from error
