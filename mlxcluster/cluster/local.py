"""The launcher behind `--local`: one child per rank, none left behind, one error shown."""

import contextlib
import os
import secrets
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass

from mlxcluster.cluster.rendezvous import Ticket
from mlxcluster.errors import ClusterError, InputError

INTERRUPTED = 130
# Once the job is ending: the leader's time to save a checkpoint, then everyone's to exit.
SAVE_S = 120.0
EXIT_S = 3.0
THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


@dataclass(frozen=True)
class Report:
    """A failed rank's last word. `blames` is the rank whose failure caused this one."""

    message: str
    exit_code: int
    blames: int | None = None

    def post(self, ticket: Ticket) -> None:
        with contextlib.suppress(OSError):  # The launcher, and its folder, may be gone.
            ticket.post("report", asdict(self))


@dataclass(frozen=True)
class _Child:
    ticket: Ticket
    process: "subprocess.Popen[bytes]"

    def __str__(self) -> str:
        return f"rank {self.ticket.rank} ({socket.gethostname()})"

    def exited(self) -> bool:
        return self.process.poll() is not None

    def report(self) -> Report | None:
        found = self.ticket.read("report", self.ticket.rank)
        return Report(**found) if found else None


def launch(command: Sequence[str], size: int) -> None:
    """Run `command` once per rank. Raises what ended the job, unless it ended well."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = dict.fromkeys(THREAD_VARIABLES, str(max(1, (cores or 1) // size)))
    children: list[_Child] = []
    with tempfile.TemporaryDirectory(prefix="mlxcluster-") as folder:
        secret = secrets.token_hex(32)
        tickets = [Ticket(rank, size, secret, folder) for rank in range(size)]
        try:
            with tickets[0].launcher_lock():
                for ticket in tickets:
                    env = {**threads, **os.environ, **ticket.environment()}
                    process = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL)
                    children.append(_Child(ticket, process))
                # The others may finish early, and leave the rest of the work to the leader.
                while not (children[0].exited() or any(c.process.poll() for c in children)):
                    time.sleep(0.05)
                if children[0].process.poll() == 0:
                    _wait(lambda: all(child.exited() for child in children), SAVE_S)
                failed = [child for child in children if child.process.poll()]
        finally:
            _reap(children)
        if failed:
            raise _first_cause(children, failed)


def _wait(done: Callable[[], bool], timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    while not done() and time.monotonic() < deadline:
        time.sleep(0.05)


def _reap(children: list[_Child]) -> None:
    def leader_is_done() -> bool:
        reports = [child.report() for child in children]
        return not children or children[0].exited() or any(r and r.blames == 0 for r in reports)

    try:
        _wait(leader_is_done, SAVE_S)
        _wait(lambda: all(child.exited() for child in children), EXIT_S)
    finally:
        for child in children:
            child.process.kill()
        for child in children:
            child.process.wait()


def _first_cause(children: list[_Child], failed: list[_Child]) -> ClusterError:
    """A rank's own error explains most, then a silent death, then what the others saw."""
    reports = [r for child in children if (r := child.report()) and r.exit_code != INTERRUPTED]
    for report in reports:
        if report.blames is None:
            bad_input = report.exit_code == InputError.exit_code
            return (InputError if bad_input else ClusterError)(report.message)
    for child in failed:
        if child.report() is None:
            return ClusterError(f"{child} {_describe_exit(child.process.returncode)}")
    return ClusterError(reports[0].message if reports else f"{failed[0]} was interrupted")


def _describe_exit(code: int) -> str:
    if code > 0:
        return f"exited with code {code}"
    hint = ". If the system ran out of memory, lower --micro-batch." if code == -9 else ""
    return f"was ended by signal {-code} ({signal.strsignal(-code)}){hint}"
