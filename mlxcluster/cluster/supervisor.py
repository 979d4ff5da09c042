"""What our launchers share: one child per rank, none left behind, and one error shown."""

import contextlib
import signal
import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Protocol

import psutil

from mlxcluster.cluster.ticket import Ticket
from mlxcluster.errors import ClusterError, PeerLost

INTERRUPTED = 130
EXIT_S = 3.0


@dataclass(frozen=True)
class Patience:
    # Once the job is ending, the leader's time to save.
    save_s: float = 120.0
    # Once the leader is done, the others' time to finish.
    finish_s: float = 120.0


@dataclass(frozen=True)
class Report:
    """A failed rank's last word. `blames` is the rank whose failure caused this one."""

    message: str
    exit_code: int
    blames: int | None = None

    @staticmethod
    def of(error: ClusterError | KeyboardInterrupt) -> "Report":
        if isinstance(error, KeyboardInterrupt):
            return Report("Interrupted.", INTERRUPTED)
        blames = error.rank if isinstance(error, PeerLost) else None
        return Report(str(error), error.exit_code, blames)

    def post(self, ticket: Ticket) -> None:
        with contextlib.suppress(OSError):  # The launcher, and its folder, may be gone.
            ticket.post(f"report-{ticket.rank}", asdict(self))

    def error(self) -> ClusterError:
        error = ClusterError(self.message)
        error.exit_code = self.exit_code
        return error


class Process(Protocol):
    def poll(self) -> int | None: ...
    def kill(self) -> None: ...
    def wait(self) -> object: ...


class Family:
    """A rank's process on this machine. Unless it ends well, what it started ends with it."""

    def __init__(self, process: Process, pid: int) -> None:
        self._process, self._pid = process, pid
        self._offspring: set[psutil.Process] = set()
        self._counted_at = 0.0

    def poll(self) -> int | None:
        if (code := self._process.poll()) is None and time.monotonic() - self._counted_at > 1:
            self._count()  # Once it is gone, nothing tells whose they were.
        return code

    def kill(self) -> None:
        if (code := self._process.poll()) is None:
            self._count()
        self._process.kill()
        for process in self._offspring if code != 0 else ():
            with contextlib.suppress(psutil.Error):
                process.kill()

    def wait(self) -> None:
        self._process.wait()

    def _count(self) -> None:
        self._counted_at = time.monotonic()
        with contextlib.suppress(psutil.Error):
            alive = {process for process in self._offspring if process.is_running()}
            self._offspring = alive | set(psutil.Process(self._pid).children(recursive=True))


class Child:
    def __init__(self, ticket: Ticket, process: Process, host: str = "") -> None:
        self.ticket, self.process = ticket, process
        self.host = host or socket.gethostname()

    def __str__(self) -> str:
        return f"rank {self.ticket.rank} ({self.host})"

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
    tickets: Sequence[Ticket], start: Callable[[Ticket], Child], patience: Patience
) -> None:
    """Raises what ended the job, unless it ended well."""
    children: list[Child] = []

    def failed() -> list[Child]:
        if ended := [child for child in children if child.process.poll() == 0]:
            _refuse_deserters(tickets[0], ended)
        return [child for child in children if child.process.poll()]

    try:
        with tickets[0].launcher_lock():
            for ticket in tickets:
                children.append(start(ticket))
            # The others may finish early, and leave the rest of the work to the leader.
            while not (failed() or children[0].exited()):
                time.sleep(0.05)
            _wait(lambda: bool(failed()) or all(c.exited() for c in children), patience.finish_s)
            first_failed, late = failed(), [child for child in children if not child.exited()]
    finally:
        _reap(children, patience)
    if first_failed:
        raise _first_cause(tickets[0], first_failed)
    if late:
        raise ClusterError(
            f"{late[0]} was still running {patience.finish_s:g} s after rank 0 ended."
        )


def _refuse_deserters(board: Ticket, ended: list[Child]) -> None:
    calling = {topic for topic in board.topics() if topic.startswith("calling-")}
    for child in ended if calling else ():
        if f"calling-{child.ticket.rank}" not in calling:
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


def _reports(board: Ticket) -> dict[str, Report]:
    """Earliest first."""
    return {x: Report(**board.read(x)) for x in board.topics() if x.startswith("report-")}


def _reap(children: list[Child], patience: Patience) -> None:
    def leader_is_done() -> bool:
        reports = _reports(children[0].ticket).values()
        return children[0].exited() or any(report.blames == 0 for report in reports)

    try:
        for child in children:
            child.ask_to_stop()
        _wait(lambda: not children or leader_is_done(), patience.save_s)
        _wait(lambda: all(child.exited() for child in children), EXIT_S)
    finally:
        for child in children:
            child.process.kill()
        for child in children:
            child.process.wait()


def _first_cause(board: Ticket, failed: list[Child]) -> ClusterError:
    """A rank's own error explains most, then a silent death, then what the others saw."""
    by_topic = _reports(board)
    reports = [report for report in by_topic.values() if report.exit_code != INTERRUPTED]
    for report in reports:
        if report.blames is None:
            return report.error()
    for child in failed:
        if f"report-{child.ticket.rank}" not in by_topic:
            return child.silent_end()
    return reports[0].error() if reports else ClusterError(f"{failed[0]} was interrupted")
