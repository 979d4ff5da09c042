"""What our launchers share: one child per rank, none left behind, and one error shown."""

import contextlib
import logging
import signal
import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Protocol

import psutil

from mlxcluster.cluster.elastic.contacts import Contacts
from mlxcluster.cluster.launch.spec import LaunchSpec
from mlxcluster.errors import ClusterError, Leaving, PeerLost

log = logging.getLogger(__name__)

INTERRUPTED = 130
EXIT_S = 3.0


@dataclass(frozen=True)
class Timeouts:
    # Once the job is ending, the leader's time to save.
    save_s: float = 120.0
    # Once the leader is done, the others' time to finish.
    finish_s: float = 120.0


@dataclass(frozen=True)
class ExitReport:
    """A failed rank's last word. `blames` is the rank whose failure caused this one."""

    message: str
    exit_code: int
    blames: int | None = None
    # It had none. This is what the launcher beside it saw.
    died: bool = False
    # Its trouble is its own.
    leaves: bool = False

    @staticmethod
    def of(error: ClusterError | KeyboardInterrupt) -> "ExitReport":
        if isinstance(error, KeyboardInterrupt):
            return ExitReport("Interrupted.", INTERRUPTED, leaves=True)
        blames = error.rank if isinstance(error, PeerLost) else None
        return ExitReport(str(error), error.exit_code, blames, leaves=isinstance(error, Leaving))

    def publish(self, spec: LaunchSpec) -> None:
        with contextlib.suppress(OSError):  # The launcher, and its folder, may be gone.
            spec.publish(f"report-{spec.rank}", asdict(self))

    def error(self) -> ClusterError:
        error = ClusterError(self.message)
        error.exit_code = self.exit_code
        return error


class Process(Protocol):
    def poll(self) -> int | None: ...
    def kill(self) -> None: ...
    def wait(self) -> object: ...


class ProcessTree:
    """A rank's process on this machine. Unless it ends well, what it started ends with it."""

    def __init__(self, process: Process, pid: int) -> None:
        self._process, self._pid = process, pid
        self._descendants: set[psutil.Process] = set()
        self._counted_at = 0.0

    def poll(self) -> int | None:
        if (code := self._process.poll()) is None and time.monotonic() - self._counted_at > 1:
            self._count()  # Once it is gone, nothing tells whose they were.
        return code

    def kill(self) -> None:
        if (code := self._process.poll()) is None:
            self._count()
        self._process.kill()
        for process in self._descendants if code != 0 else ():
            with contextlib.suppress(psutil.Error):
                process.kill()

    def wait(self) -> None:
        self._process.wait()

    def _count(self) -> None:
        self._counted_at = time.monotonic()
        with contextlib.suppress(psutil.Error):
            alive = {process for process in self._descendants if process.is_running()}
            self._descendants = alive | set(psutil.Process(self._pid).children(recursive=True))


class Child:
    # Whether its exit is seen, rather than only the end of a connection.
    is_here = True
    # Whether it has a launcher of its own, to which it is left once the job can outlast a loss.
    is_detachable = False

    def __init__(self, spec: LaunchSpec, process: Process, host: str = "") -> None:
        self.spec, self.process = spec, process
        self.host = host or socket.gethostname()

    def __str__(self) -> str:
        return f"rank {self.spec.rank} ({self.host})"

    def exited(self) -> bool:
        return self.process.poll() is not None

    def ask_to_stop(self) -> None:
        """A child on this machine needs no word, since it watches the launcher's lock."""

    def silent_end(self) -> ClusterError:
        """What to say if it failed without a report."""
        return ClusterError(f"{self} {describe_exit(self.process.poll() or 0)}")


@contextlib.contextmanager
def private_folder() -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix="mlxcluster-") as folder:
        yield folder


def supervise(
    specs: Sequence[LaunchSpec], start: Callable[[LaunchSpec], Child], timeouts: Timeouts
) -> None:
    """Raises what ended the job, unless it ended well."""
    job = _Ranks(specs[0])
    try:
        with specs[0].launcher_lock():
            for spec in specs:
                job.children.append(start(spec))
            job.review()
            # The others may finish early, and leave the rest of the work to the leader.
            while not (job.failed() or job.members[0] in job.exited):
                time.sleep(0.05)
            _wait(lambda: bool(job.failed()) or job.exited >= {*job.members}, timeouts.finish_s)
            first_failed, late = job.failed(), [c for c in job.members if c not in job.exited]
    finally:
        job.review()
        _reap(job, timeouts)
    if first_failed:
        raise _first_cause(job.reports(), first_failed)
    if late:
        raise ClusterError(
            f"{late[0]} was still running {timeouts.finish_s:g} s after rank 0 ended."
        )


class _Ranks:
    """Its `members` are the children on which its outcome depends, the leader first.

    That is all of them, unless the ranks have said that they can go on without one.
    """

    def __init__(self, store: LaunchSpec) -> None:
        self.children: list[Child] = []
        self.members: list[Child] = []
        self.exited: set[Child] = set()
        self._store = store
        self._outlasted: set[Child] = set()

    def failed(self) -> list[Child]:
        if (exited := {child for child in self.children if child.exited()}) - self.exited:
            self.exited |= exited
            self.review()
        if ended := [child for child in self.members if child.process.poll() == 0]:
            _refuse_deserters(self._store, ended)
        return [child for child in self.members if child in self.exited and child.process.poll()]

    def reports(self) -> dict[int, ExitReport]:
        """The members', by rank and earliest first."""
        topics = {f"report-{child.spec.rank}": child.spec.rank for child in self.members}
        store = self._store
        return {topics[x]: ExitReport(**store.read(x)) for x in store.topics() if x in topics}

    def review(self) -> None:
        if not (published := Contacts.published(self._store)):
            self.members = self.children
            return
        self.children = [child for child in self.children if not child.is_detachable]
        for child in self.exited.intersection(self.children) - self._outlasted:
            if (contacts := published.get(child.spec.rank)) and self._outlasts(child, contacts):
                self._outlasted.add(child)
        nodes = max((c.view for c in published.values()), key=lambda view: view.epoch).nodes
        places = {
            child: nodes.index(contacts.node) if contacts else len(nodes)
            for child in self.children
            if not (contacts := published.get(child.spec.rank)) or contacts.node in nodes
        }
        members = sorted(places, key=places.__getitem__) or self.children
        self.members = [child for child in members if child not in self._outlasted] or members

    def _outlasts(self, child: Child, contacts: Contacts) -> bool:
        """Whether the others may go on after this exit: a death, or a leaving."""
        said = self._store.read(f"report-{child.spec.rank}")
        if contacts.is_over or not child.process.poll():
            return False
        if said and not said["died"]:
            return said["leaves"]
        if child.is_here:
            contacts.tell_of_exit()
        if len(self.children) > 1:
            log.warning(said["message"] if said else child.silent_end())
        return True


def _refuse_deserters(store: LaunchSpec, ended: list[Child]) -> None:
    calling = {topic for topic in store.topics() if topic.startswith("calling-")}
    for child in ended if calling else ():
        if f"calling-{child.spec.rank}" not in calling:
            raise ClusterError(f"{child} ended without joining, and the others wait for it.")


def describe_exit(code: int) -> str:
    if code > 0:
        return f"exited with code {code}"
    hint = ". The system may have run out of memory." if code == -9 else ""
    return f"was ended by signal {-code} ({signal.strsignal(-code)}){hint}"


def _wait(done: Callable[[], bool], timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    while not done() and time.monotonic() < deadline:
        time.sleep(0.05)


def _reap(job: _Ranks, timeouts: Timeouts) -> None:
    def leader_is_done() -> bool:
        return job.members[0].exited() or any(r.blames == 0 for r in job.reports().values())

    try:
        for child in job.children:
            child.ask_to_stop()
        _wait(lambda: not job.members or leader_is_done(), timeouts.save_s)
        _wait(lambda: all(child.exited() for child in job.members), EXIT_S)
    finally:
        for child in job.children:
            child.process.kill()
        for child in job.children:
            child.process.wait()


def _first_cause(by_rank: dict[int, ExitReport], failed: list[Child]) -> ClusterError:
    """A rank's own error explains most, then a silent death, then what the others saw."""
    reports = [report for report in by_rank.values() if report.exit_code != INTERRUPTED]
    for report in reports:
        if report.blames is None:
            return report.error()
    for child in failed:
        if child.spec.rank not in by_rank:
            return child.silent_end()
    return reports[0].error() if reports else ClusterError(f"{failed[0]} was interrupted")
