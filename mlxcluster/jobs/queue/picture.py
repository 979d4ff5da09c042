"""A queue among this machine's live runs, where `dashboard`, `stop` and --detach find it."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator

from mlxcluster.cluster.live.board import Board
from mlxcluster.cluster.live.registry import Entry, new_holder
from mlxcluster.jobs import tables
from mlxcluster.jobs.queue import reports
from mlxcluster.jobs.queue.server import WATCH_S, Server
from mlxcluster.jobs.wire import Message

MOST_JOBS = 100


@contextlib.contextmanager
def publishing(server: Server, run_id: str, join_line: str) -> Iterator[Callable[[], None]]:
    """Gives a function to call every second or so. The queue counts as begun at its first job."""
    board = Board(server.name, run_id, "waiting")
    entry, logger, handler = (
        Entry.of(board.run_id),
        logging.getLogger("mlxcluster.jobs"),
        _Log(board),
    )

    def publish() -> None:
        jobs = reports.jobs(server.scheduler, MOST_JOBS)
        workers = reports.workers(server.scheduler, also_gone=False)
        if board.state == "waiting" and any(x["submitted_at"] > board.started_at for x in jobs):
            board.state = "running"
        queue = {
            "workers": tables.workers(workers),
            "jobs": tables.jobs(sorted(jobs, key=_open_then_newest)),
        }
        with handler.lock or contextlib.nullcontext():
            server.snapshot = board.snapshot() | {"queue": queue | {"join": join_line}}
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
            board.state = "stopped"
            publish()
            time.sleep(2 * WATCH_S * server.has_been_watched)  # So that they see how it ended.


def _open_then_newest(job: Message) -> tuple[bool, int]:
    return (True, -job["id"]) if job["ended_at"] else (False, job["id"])


class _Log(logging.Handler):
    def __init__(self, board: Board) -> None:
        super().__init__(logging.INFO)
        self._board = board

    def emit(self, record: logging.LogRecord) -> None:
        kind = "warning" if record.levelno >= logging.WARNING else "info"
        self._board.log("queue", record.getMessage()[:500], kind)
