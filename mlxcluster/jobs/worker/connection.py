"""A worker's connection to its queue, which it reopens whenever it breaks."""

import contextlib
import functools
import logging
import secrets
import shutil
import threading
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import filelock

from mlxcluster import units
from mlxcluster.cluster.shipping import transfer
from mlxcluster.jobs import state_folder, wire
from mlxcluster.jobs.contact import Contact, NoAnswer
from mlxcluster.jobs.resources import Resources
from mlxcluster.jobs.wire import Message
from mlxcluster.jobs.worker import command_folders
from mlxcluster.jobs.worker.calls import Call, Interpreters
from mlxcluster.jobs.worker.commands import Command
from mlxcluster.jobs.worker.outbox import Outbox
from mlxcluster.jobs.worker.runs import Run, WorkerContext

log = logging.getLogger(__name__)

ABSENCE_S = 1800.0
LEAVE_S, REDIAL_S = 10.0, 0.5


class Worker:
    def __init__(self, queue: Contact, resources: Resources, *, is_own: bool = False) -> None:
        """`is_own` is for the one in the queue's process."""
        self.id, self.resources = secrets.token_hex(8), resources
        self._queue, self._is_own = queue, is_own
        self._outbox = Outbox()
        self._context = WorkerContext(state_folder() / "work" / self.id, queue, self._outbox)
        self._interpreters = Interpreters()
        self._runs: dict[str, Run] = {}
        self._sender: wire.Sender | None = None
        self._welcomed, self._leaving = threading.Event(), threading.Event()
        self._problem: Exception | None = None
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def in_background(self) -> Iterator[None]:
        """Work on a thread. Enters once the queue has admitted it, and stops its jobs on exit."""
        for held in () if self._is_own else command_folders.unattended():
            log.info(f"Job {held.job}'s outputs wait for `job fetch`, in {held.here}.")
        with self._scratch():
            threading.Thread(target=self._keep_calling, name="worker", daemon=True).start()
            try:
                while not self._welcomed.wait(0.1):
                    self.check()
                yield
            finally:
                self._leave()

    def check(self) -> None:
        """Raise the error for which it gave up on its queue, if any."""
        if self._problem:
            raise self._problem

    @contextlib.contextmanager
    def _scratch(self) -> Iterator[None]:
        """This worker's scratch folder. Also removes those that killed workers left."""
        folder = self._context.folder
        folder.parent.mkdir(exist_ok=True)
        with filelock.FileLock(folder.with_suffix(".lock"), thread_local=False):
            for other in filter(Path.is_dir, folder.parent.glob("[0-9a-f]" * len(self.id))):
                with contextlib.suppress(OSError), filelock.FileLock(f"{other}.lock", timeout=0):
                    shutil.rmtree(other, ignore_errors=True)
                    other.with_suffix(".lock").unlink()
            folder.mkdir()
            try:
                yield
            finally:
                shutil.rmtree(folder, ignore_errors=True)
        folder.with_suffix(".lock").unlink(missing_ok=True)

    def _keep_calling(self) -> None:
        lost_at, is_told = time.monotonic(), False
        while not self._leaving.is_set():
            try:
                called_at = time.monotonic()
                self._work_for_one_connection()
                lost_at, is_told = time.monotonic(), False
                self._leaving.wait(max(0.0, called_at + REDIAL_S - lost_at))
            except NoAnswer as error:
                if (gone_s := time.monotonic() - lost_at) > ABSENCE_S:
                    self._problem = NoAnswer(f"{error} It has been {units.duration(gone_s)}.")
                    return
                if not is_told and not self._leaving.is_set():
                    log.warning("The queue has gone. Jobs go on, and this machine keeps calling.")
                    is_told = True
                self._leaving.wait(0.2 if gone_s < 60 else 2.0)
            except Exception as error:  # For the main thread to raise.
                self._problem = error
                return

    def _work_for_one_connection(self) -> None:
        link = self._queue.call()
        why = "That worker was stopped or lost before it had sent them."
        outputs = [command_folder.notice(why) for command_folder in command_folders.unattended()]
        with self._lock:  # In this order, since a run queues its end before it is removed.
            held = [*self._runs, *self._outbox.unreported_runs()]
        about = {"worker": self.id, "is_own": self._is_own, "resources": asdict(self.resources)}
        self._sender = sender = wire.Sender(link)
        sender.send({"request": "work", "runs": held, "held": outputs, **about})
        try:
            with contextlib.suppress(*wire.LOST):
                while True:
                    self._handle(*wire.receive(link))
                    self._interpreters.retire_idle()
        finally:
            self._outbox.use(None)
            sender.close()

    def _handle(self, order: Message, data: bytes) -> None:
        if (kind := order["kind"]) in ("welcome", "heard"):
            self._outbox.acknowledge(order["heard"])
        if kind == "welcome":
            self._outbox.use(self._sender)
            if not self._is_own:
                log.info(f"Working for the queue at {self._queue}, as {order['name']}.")
            self._welcomed.set()
        elif kind == "start":
            self._start(order, data)
        elif kind == "stop" and (run := self._runs.get(order["run"])):
            run.stop()
        elif kind == "hand_over":
            work = functools.partial(command_folders.hand_over, self._queue, order)
            threading.Thread(target=work, name="outputs", daemon=True).start()
        elif kind == "drop" and (command_folder := command_folders.CommandFolder.of(order["run"])):
            # Not a daemon as this thread is, since a private queue ends right after a fetch.
            threading.Thread(target=command_folder.release, name="outputs", daemon=False).start()
        elif kind == "gc":
            transfer.sweep_cache(order["older_than_s"])

    def _start(self, order: Message, arguments: bytes) -> None:
        run: Run
        if order["spec"]["command"]:
            run = Command(order, self._context, self.resources)
            if not self._is_own:
                log.info(f"Running job {order['job']}: {run.spec.name}")
        else:
            run = Call(order, self._context, self.resources, self._interpreters, arguments)

        def work() -> None:
            failure, result = run.outcome()
            if not self._leaving.is_set():  # Otherwise "leaving" tells the queue.
                done = {"kind": "done", "run": run.id, "job": order["job"], "failure": failure}
                self._outbox.put(done, result)
            with self._lock:
                del self._runs[run.id]

        with self._lock:
            if not self._leaving.is_set():
                self._runs[run.id] = run
                threading.Thread(target=work, name="run", daemon=True).start()

    def _leave(self) -> None:
        with self._lock:
            self._leaving.set()
            runs = list(self._runs.values())
        self._context.is_closing.set()
        self._outbox.close()
        for run in runs:
            run.stop()
        deadline = time.monotonic() + LEAVE_S
        while self._runs and time.monotonic() < deadline:
            time.sleep(0.01)
        self._interpreters.close()
        self._outbox.put({"kind": "leaving"})
        self._outbox.drain(2.0)
        if self._sender:
            self._sender.close()
