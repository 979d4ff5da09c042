import contextlib
import logging
import shlex
import signal

import pytest

from mlxcluster.cli.main import main
from mlxcluster.cluster.launch import interrupts
from mlxcluster.jobs import client
from mlxcluster.jobs.functions import session
from mlxcluster.jobs.queue.server import Server
from mlxcluster.jobs.worker import Worker
from tests.support.machines import machine
from tests.support.runs import Result


@pytest.fixture
def command(jobs, capfd, monkeypatch):
    """`command("job list")` runs it in this process, in a folder and a state folder of its own."""
    handlers = {x: signal.getsignal(x) for x in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    logger = logging.getLogger("mlxcluster")
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(logger, name, getattr(logger, name))
    monkeypatch.setattr(interrupts, "_stopping_since", None)

    def run(line, *words):
        capfd.readouterr()
        try:
            code = main([*shlex.split(line), *words])
        finally:
            logger.setLevel(logging.WARNING)  # Or a queue in this process would talk as well.
        return Result(code, *capfd.readouterr())

    yield run
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture
def queue(jobs, monkeypatch):
    """A queue on loopback, with a worker named head. `queue.add(name, ...)` adds another."""
    monkeypatch.setattr(client, "_connected", [])
    with Server("lab", "orange kettle", machine("head")) as server, contextlib.ExitStack() as stack:

        def add(name, **resources):
            leave = stack.enter_context(contextlib.ExitStack())
            leave.enter_context(Worker(server.contact, machine(name, **resources)).in_background())
            return leave

        server.add = add
        stack.callback(session.close_all)
        yield server
