"""Publishing a queue's snapshots to the registry, where `dashboard`, `stop` and --detach look."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator

from mlxcluster.cluster.telemetry.registry import RegistryEntry, new_holder
from mlxcluster.cluster.telemetry.run_state import RunState
from mlxcluster.jobs import tables
from mlxcluster.jobs.queue import reports
from mlxcluster.jobs.queue.server import WATCH_S, Server
from mlxcluster.jobs.wire import Message

MOST_JOBS = 100


@contextlib.contextmanager
def publishing(server: Server, run_id: str, join_line: str) -> Iterator[Callable[[], None]]:
    """Yields a function to call about once a second. The first job makes the state "running"."""
    run_state = RunState(server.name, run_id, "waiting")
    entry = RegistryEntry.of(run_state.run_id)
    logger = logging.getLogger("mlxcluster.jobs")
    handler = _Log(run_state)

    def publish() -> None:
        jobs = reports.jobs(server.scheduler, MOST_JOBS)
        workers = reports.workers(server.scheduler, also_gone=False)
        if run_state.state == "waiting" and any(
            x["submitted_at"] > run_state.started_at for x in jobs
        ):
            run_state.state = "running"
        queue = {
            "workers": tables.workers(workers),
            "jobs": tables.jobs(sorted(jobs, key=_open_then_newest)),
        }
        with handler.lock or contextlib.nullcontext():
            server.snapshot = run_state.snapshot() | {"queue": queue | {"join": join_line}}
        with contextlib.suppress(OSError):
            entry.write(server.snapshot)
            server.is_asked_to_stop |= entry.is_asked_to_stop

    logger.addHandler(handler)
    with entry.hold(new_holder()):
        try:
            yield publish
        finally:
            server.working.close()
            logger.removeHandler(handler)
            run_state.state = "stopped"
            publish()
            time.sleep(2 * WATCH_S * server.has_been_watched)  # So that they see how it ended.


def _open_then_newest(job: Message) -> tuple[bool, int]:
    return (True, -job["id"]) if job["ended_at"] else (False, job["id"])


class _Log(logging.Handler):
    def __init__(self, run_state: RunState) -> None:
        super().__init__(logging.INFO)
        self._run_state = run_state

    def emit(self, record: logging.LogRecord) -> None:
        kind = "warning" if record.levelno >= logging.WARNING else "info"
        self._run_state.log("queue", record.getMessage()[:500], kind)
