"""A program's calls that are under way, and the thread that brings their results."""

import atexit
import builtins
import contextlib
import inspect
import logging
import os
import secrets
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from pathlib import Path
from typing import Any

from mlxcluster import units
from mlxcluster.cluster.shipping.bundle import FileBundle
from mlxcluster.errors import ClusterError, Misuse, RemoteError, warn_once
from mlxcluster.jobs import attach, contact, wire
from mlxcluster.jobs.client import Client, pointed_at
from mlxcluster.jobs.contact import Contact
from mlxcluster.jobs.functions import source, values
from mlxcluster.jobs.functions.serve import FUNCTION, MODULES
from mlxcluster.jobs.spec import CANCELLED, MAX_CALLS, SUCCEEDED, CallSettings, Spec
from mlxcluster.jobs.wire import Message

log = logging.getLogger(__name__)

_FRAMEWORKS = {"mlx": "mlx", "mlx_lm": "mlx", "torch": "torch", "torch_compat": "torch"}

_sessions: dict[Contact, "Session"] = {}
_choosing = threading.Lock()


def send(
    function: Any, settings: CallSettings, calls: list[Any], gather: Callable[[list[Any]], Any]
) -> "Future[Any]":
    """Whatever cannot be sent is refused here, before anything is."""
    if len(calls) > MAX_CALLS:
        raise Misuse(f"A map takes up to {MAX_CALLS} calls. Give each call a share of the items.")
    signature = inspect.signature(function)
    encoded = [_encode(signature, *call) for call in calls]
    if (size := sum(map(len, encoded))) > wire.MAX_DATA_BYTES:
        raise Misuse(
            f"The arguments take {units.size(size)}, and a map holds up to "
            f"{units.size(wire.MAX_DATA_BYTES)}. Make what the calls share a global, which is "
            "sent once."
        )
    extracted, bundle = source.extract(function), FileBundle()
    for path in extracted.modules.values():
        bundle.add_modules(path, MODULES)
    for line in bundle.left_out():
        warn_once(log, line)
    about = {
        "name": extracted.name,
        "steps": extracted.steps,
        "packages": sorted(extracted.packages),
    }
    frameworks = sorted({_FRAMEWORKS[x] for x in extracted.packages if x in _FRAMEWORKS})
    with tempfile.TemporaryDirectory(prefix="mlxcluster-") as folder:
        bundle.files[FUNCTION] = Path(folder, FUNCTION)
        bundle.files[FUNCTION].write_bytes(values.encode(about, f"What {extracted.name} uses"))
        spec = settings.spec(f"{extracted.name}()", frameworks)
        return _session(settings.target).submit(spec, bundle, encoded, gather)


def _encode(signature: inspect.Signature, args: Any, kwargs: Any) -> bytes:
    named = signature.bind(*args, **kwargs).arguments
    try:
        return values.encode((args, kwargs), "The arguments")
    except values.Unsendable:
        for name, value in named.items():  # Again, to say which.
            values.outline(value, f"The argument {name}", lambda _: None)
        raise


def _session(target: str) -> "Session":
    with _choosing:
        if (found := contact.find(target, pointed_at())) not in _sessions:
            _sessions[found] = Session(Client("auto", found))
        return _sessions[found]


class JobFuture(Future[Any]):
    """It stays pending until it is done, so that it can be cancelled at any time."""

    def __init__(self, client: Client, job_id: int, gather: Callable[[list[Any]], Any]) -> None:
        super().__init__()
        self.job_id = job_id
        self._client, self._gather = client, gather
        self._results: dict[int, bytes] = {}
        self._settling = threading.RLock()

    def cancel(self) -> bool:
        """Returns once the call has been stopped."""
        if not self.done() and self._client.ask("cancel", job=self.job_id)["state"] == CANCELLED:
            self._become_cancelled()
        return self.cancelled()

    def hear(self, record: Message) -> None:
        if record["kind"] == "output":
            with contextlib.suppress(OSError, ValueError):
                attach.write(record["stream"], record["data"])
        elif record["kind"] == "event" and record["is_notable"]:
            log.warning(record["text"])
        elif record["kind"] == "result":
            self._results[record["task"]] = record["data"]
        elif record["kind"] == "end" and record["state"] == CANCELLED:
            self._become_cancelled()
        elif record["kind"] == "end" and record["state"] != SUCCEEDED:
            self.set_exception(_error(record))
        elif record["kind"] == "end":
            results = (self._results.pop(task) for task in range(len(self._results)))
            self.set_result(self._gather([values.decode(data) for data in results]))

    def _become_cancelled(self) -> None:
        with self._settling:
            if not self.done() and super().cancel():
                self.set_running_or_notify_cancel()


class Session:
    def __init__(self, client: Client) -> None:
        self._client, self._id = client, secrets.token_hex(16)
        self._jobs: dict[int, JobFuture] = {}
        self._after, self._is_following = 0, False
        # Held across a submit, so that no record is read before its job is known.
        self._lock = threading.Lock()

    def submit(
        self, spec: Spec, bundle: FileBundle, calls: list[bytes], gather: Callable[[list[Any]], Any]
    ) -> JobFuture:
        with self._lock:
            job_id = self._client.submit(spec, bundle, calls, self._id)
            self._jobs[job_id] = job = JobFuture(self._client, job_id, gather)
            if not self._is_following:
                self._is_following = True
                threading.Thread(target=self._follow, name="results", daemon=True).start()
        return job

    def abandon(self) -> None:
        """Cancel the open jobs, since the program is exiting."""
        with contextlib.suppress(ClusterError):
            for job in reversed(list(self._jobs.values())):
                job.cancel()
        self._client.close()

    def _follow(self) -> None:
        with contextlib.closing(self._client.clone()) as client:
            while self._has_more():
                try:
                    records = client.records(self._after, wait=True, session=self._id)
                except ClusterError as error:
                    with self._lock:
                        jobs, self._jobs = self._jobs, {}
                    for job in jobs.values():
                        _fail(job, error)
                    continue
                for record in records:
                    self._pass_on(record)

    def _pass_on(self, record: Message) -> None:
        self._after = record["id"]
        with self._lock:
            take = self._jobs.pop if record["kind"] == "end" else self._jobs.get
            job = take(record["job"], None)
        try:
            if job:
                job.hear(record)
        except Exception as error:  # Such as a framework that fails to import for a result.
            assert job
            _fail(job, error)

    def _has_more(self) -> bool:
        with self._lock:
            self._is_following = bool(self._jobs)
            return self._is_following


def _fail(job: JobFuture, error: Exception) -> None:
    with contextlib.suppress(InvalidStateError):
        job.set_exception(error)


def _error(end: Message) -> ClusterError:
    """The error for a failed job. It subclasses any built-in exception that the call raised."""
    headline = f"Job {end['job']} {end['reason']}"
    if not (raised := end.get("raised")):
        return ClusterError(headline)
    text = f"{headline}\n\n{raised['traceback'].rstrip()}"
    for name in raised["kinds"]:
        kind = getattr(builtins, name, None)
        if isinstance(kind, type) and issubclass(kind, Exception) and kind is not Exception:
            with contextlib.suppress(TypeError):  # Some take particular arguments.
                members = {"__str__": Exception.__str__, "__module__": "mlxcluster"}
                return type("RemoteError", (RemoteError, kind), members)(text)
    return RemoteError(text)


@atexit.register
def close_all() -> None:
    while _sessions:
        _sessions.popitem()[1].abandon()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_sessions.clear)
