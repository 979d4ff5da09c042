"""Supervising ranks: one child per rank, none left behind, and one error shown."""

import contextlib
import logging
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Protocol

from mlxcluster.cluster.elastic.contacts import Contacts
from mlxcluster.cluster.launch.descendants import Descendants
from mlxcluster.cluster.launch.spec import LaunchSpec
from mlxcluster.errors import ClusterError, Leaving, PeerLost

log = logging.getLogger(__name__)

INTERRUPTED = 130
EXIT_S = 3.0


@dataclass(frozen=True)
class Timeouts:
    # How long rank 0 gets to save once the job is ending.
    save_s: float = 120.0
    # How long the others get to finish once rank 0 has.
    finish_s: float = 120.0


@dataclass(frozen=True)
class ExitReport:
    """Why a rank failed. `blames` is the rank whose failure caused this one."""

    message: str
    exit_code: int
    blames: int | None = None
    # The rank died without a report, and its agent wrote this one.
    died: bool = False
    # The failure concerns only this rank, so an elastic job continues.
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
    """A rank's process on this machine. Unless it exits with 0, its descendants die with it."""

    def __init__(self, process: Process, pid: int) -> None:
        self.process, self._descendants = process, Descendants(pid)

    def poll(self) -> int | None:
        if (code := self.process.poll()) is None:
            self._descendants.track()
        return code

    def kill(self) -> None:
        if (code := self.process.poll()) is None:
            self._descendants.scan()
        self.process.kill()
        if code != 0:
            self._descendants.kill()

    def wait(self) -> None:
        self.process.wait()


class Child:
    # Whether its exit is seen, rather than only the end of a connection.
    is_here = True
    # Whether it has a node agent, which takes over once the job has become elastic.
    is_detachable = False

    def __init__(self, spec: LaunchSpec, process: Process, host: str = "") -> None:
        self.spec, self.process = spec, process
        self.host = host or socket.gethostname()

    def __str__(self) -> str:
        return f"rank {self.spec.rank} ({self.host})"

    def exited(self) -> bool:
        return self.process.poll() is not None

    def ask_to_stop(self) -> None:
        """A local child needs no message, since it watches the launcher's lock."""

    def unreported_failure(self) -> ClusterError:
        """The error to raise if it failed without an exit report."""
        return ClusterError(f"{self} {describe_exit(self.process.poll() or 0)}")


def private_folder() -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(prefix="mlxcluster-")


def start_rank(
    words: Sequence[str], spec: LaunchSpec, variables: Mapping[str, str] | None = None, **popen: Any
) -> ProcessTree:
    """Start `mlxcluster WORDS` as one rank on this machine. Every launcher and agent uses this."""
    command = [sys.executable, "-m", "mlxcluster", *words]
    env = {**spec.environment(), **(variables or {})}
    process = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, **popen)
    return ProcessTree(process, process.pid)


def run_local(
    entries: Sequence[str],
    start: Callable[[LaunchSpec], ProcessTree],
    timeouts: Timeouts,
    node: int = 0,
    nodes: int = 1,
) -> None:
    """Run a rank per entry here. With several `nodes`, each has a launcher of its own."""
    here, secret = len(entries), secrets.token_hex(32) if nodes == 1 else None
    with private_folder() as folder:
        shared: Any = {"size": nodes * here, "local_size": here, "secret": secret, "folder": folder}
        specs = [
            LaunchSpec(rank=node * here + i, local_rank=i, entry=entry, **shared)
            for i, entry in enumerate(entries)
        ]
        supervise(specs, lambda spec: Child(spec, start(spec)), timeouts)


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
            wait_until(
                lambda: bool(job.failed()) or job.exited >= {*job.members}, timeouts.finish_s
            )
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
    """The supervised children. The job's outcome depends on `members`, the leader first.

    That is all of them, unless the job has become elastic.
    """

    def __init__(self, store: LaunchSpec) -> None:
        self.children: list[Child] = []
        self.members: list[Child] = []
        self.exited: set[Child] = set()
        self._store = store
        self._survived: set[Child] = set()

    def failed(self) -> list[Child]:
        if (exited := {child for child in self.children if child.exited()}) - self.exited:
            self.exited |= exited
            self.review()
        if ended := [child for child in self.members if child.process.poll() == 0]:
            _check_all_joined(self._store, ended)
        return [child for child in self.members if child in self.exited and child.process.poll()]

    def reports(self) -> dict[int, ExitReport]:
        """The members' exit reports by rank, earliest first."""
        topics = {f"report-{child.spec.rank}": child.spec.rank for child in self.members}
        store = self._store
        return {topics[x]: ExitReport(**store.read(x)) for x in store.topics() if x in topics}

    def review(self) -> None:
        if not (published := Contacts.published(self._store)):
            self.members = self.children
            return
        self.children = [child for child in self.children if not child.is_detachable]
        for child in self.exited.intersection(self.children) - self._survived:
            if (contacts := published.get(child.spec.rank)) and self._is_survivable(
                child, contacts
            ):
                self._survived.add(child)
        nodes = max((c.view for c in published.values()), key=lambda view: view.epoch).nodes
        places = {
            child: nodes.index(contacts.node) if contacts else len(nodes)
            for child in self.children
            if not (contacts := published.get(child.spec.rank)) or contacts.node in nodes
        }
        members = sorted(places, key=places.__getitem__) or self.children
        self.members = [child for child in members if child not in self._survived] or members

    def _is_survivable(self, child: Child, contacts: Contacts) -> bool:
        """Whether an elastic job continues after this exit: the rank died, or left on its own."""
        said = self._store.read(f"report-{child.spec.rank}")
        if contacts.is_over or not child.process.poll():
            return False
        if said and not said["died"]:
            return said["leaves"]
        if child.is_here:
            contacts.announce_exit()
        if len(self.children) > 1:
            log.warning(said["message"] if said else child.unreported_failure())
        return True


def _check_all_joined(store: LaunchSpec, ended: list[Child]) -> None:
    calling = {topic for topic in store.topics() if topic.startswith("calling-")}
    for child in ended if calling else ():
        if f"calling-{child.spec.rank}" not in calling:
            raise ClusterError(f"{child} ended without joining, and the others wait for it.")


def describe_exit(code: int) -> str:
    if code > 0:
        return f"exited with code {code}"
    hint = ". The system may have run out of memory." if code == -9 else ""
    return f"was ended by signal {-code} ({signal.strsignal(-code)}){hint}"


def wait_until(done: Callable[[], bool], timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    while not done() and time.monotonic() < deadline:
        time.sleep(0.05)


def _reap(job: _Ranks, timeouts: Timeouts) -> None:
    def leader_is_done() -> bool:
        return job.members[0].exited() or any(r.blames == 0 for r in job.reports().values())

    try:
        for child in job.children:
            child.ask_to_stop()
        wait_until(lambda: not job.members or leader_is_done(), timeouts.save_s)
        wait_until(lambda: all(child.exited() for child in job.members), EXIT_S)
    finally:
        for child in job.children:
            child.process.kill()
        for child in job.children:
            child.process.wait()


def _first_cause(by_rank: dict[int, ExitReport], failed: list[Child]) -> ClusterError:
    """The root cause: a rank's own error, else a death with no report, else a `PeerLost`."""
    reports = [report for report in by_rank.values() if report.exit_code != INTERRUPTED]
    for report in reports:
        if report.blames is None:
            return report.error()
    for child in failed:
        if child.spec.rank not in by_rank:
            return child.unreported_failure()
    return reports[0].error() if reports else ClusterError(f"{failed[0]} was interrupted")
