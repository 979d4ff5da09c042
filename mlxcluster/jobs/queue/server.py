"""A queue's server, and the worker on the queue's own machine."""

import contextlib
import logging
import socket
import sqlite3
import threading
import time
from collections.abc import Callable, Sequence

import filelock

from mlxcluster import __version__, disk
from mlxcluster.cluster import pairing, peers
from mlxcluster.cluster.telemetry.registry import Snapshot
from mlxcluster.errors import ClusterError, InputError
from mlxcluster.jobs import contact, identity, resources, state_folder, wire
from mlxcluster.jobs.contact import Contact
from mlxcluster.jobs.queue.cleaning import drop_inputs
from mlxcluster.jobs.queue.fetching import Callbacks
from mlxcluster.jobs.queue.pool import Member, WorkerLink
from mlxcluster.jobs.queue.requests import Requests
from mlxcluster.jobs.queue.reserve import HOW_TO_FREE, StoreFull
from mlxcluster.jobs.queue.scheduler import Scheduler
from mlxcluster.jobs.queue.store import Store
from mlxcluster.jobs.resources import Resources
from mlxcluster.jobs.worker import Worker
from mlxcluster.transport.handshake import WrongSecret, plain_address
from mlxcluster.transport.link import Link
from mlxcluster.transport.listener import Listener
from mlxcluster.transport.routes import LOOPBACK

log = logging.getLogger(__name__)

STORE = "queue.sqlite"
# An idle client is disconnected after this long. It reconnects when it needs to.
IDLE_S = 600.0
ACK_BYTES = 1 << 20
TICK_S = WATCH_S = 0.5


class Busy(InputError):
    pass


class Server(contextlib.ExitStack):
    """One per state folder. It serves from construction until it is closed."""

    def __init__(
        self,
        name: str,
        code: str,
        offer: Resources | None,
        *,
        ports: Sequence[int] = (0,),
        loopback_only: bool = True,
    ) -> None:
        """Without an `offer` it is private, and detects the frameworks only when needed."""
        super().__init__()
        self.name, self._code, self._guesses = name, code, pairing.Guesses()
        self._clients: set[Link] = set()
        self._admitting, self._has_ended = threading.Lock(), False
        self.has_been_called = self.has_been_watched = self.is_asked_to_stop = False
        self.snapshot: Snapshot | None = None
        self._is_probed, self._probing = offer is not None, threading.Lock()
        self._links: set[Link] = set()
        self._folder, self._closing = state_folder(), threading.Event()
        peers.known()  # Report a damaged file now, not at the first connection.
        with contextlib.ExitStack() as stack:
            stack.enter_context(_only_one(is_private=offer is None))
            disk.clear_drafts(self._folder / "files")
            store = Store(self._folder / STORE)
            self.scheduler = Scheduler(store, is_private=offer is None)
            self._callbacks = Callbacks(self.scheduler)
            stack.callback(self._close_store)
            stack.callback(self._hang_up)
            try:
                listener = Listener(ports, self._greet, loopback_only=loopback_only)
            except OSError as error:
                raise InputError(f"Cannot listen on port {ports[-1]}: {error.strerror}.") from error
            stack.callback(listener.close)
            self.contact = Contact(LOOPBACK, listener.port, is_here=True, is_private=offer is None)
            self._worker = Worker(self.contact, offer or resources.hardware(), is_own=True)
            # Closing this ends the machine's own jobs, and leaves the queue open to questions.
            self.working = stack.enter_context(contextlib.ExitStack())
            self.working.enter_context(self._worker.in_background())
            self.working.enter_context(contact.noting(contact.HERE, self.contact))
            threading.Thread(target=self._tick, name="ticks", daemon=True).start()
            stack.callback(self._closing.set)
            self.push(stack.pop_all())

    def end_if_idle(self) -> bool:
        """If idle, refuse clients from now on, who then start another queue."""
        with self._admitting:
            self._has_ended = not (self._clients or self.scheduler.unfinished())
            return self._has_ended

    def _tick(self) -> None:
        while not self._closing.wait(TICK_S):
            with contextlib.suppress(sqlite3.Error):  # Requests report the error.
                self.scheduler.tick()
                drop_inputs(self.scheduler, self._folder / "files")

    def _greet(self, sock: socket.socket, address: str, trusted: Callable[[], None]) -> None:
        with contextlib.closing(sock):
            try:
                link = pairing.accept(sock, address, self._code, self._guesses).link
                trusted()
                self._links.add(link)
                try:
                    self._serve(link, wire.receive(link)[0].get("for"))
                finally:
                    self._links.discard(link)
            except WrongSecret:
                log.warning(f"{address} gave a wrong token.")
            except sqlite3.ProgrammingError:
                pass  # The queue has closed.
            except sqlite3.Error as error:
                log.warning(f"Cannot write to {self._folder / STORE}: {error}.")
            except (*wire.LOST, ClusterError, KeyError, TypeError, ValueError) as error:
                log.debug(f"Done with {address}: {error!r}")

    def _serve(self, link: Link, purpose: object) -> None:
        if purpose in ("watch", "stop"):
            self.has_been_watched = True
            self.is_asked_to_stop |= purpose == "stop"
            while True:
                link.send_object({"snapshot": self.snapshot}, wire.SILENCE_S)
                time.sleep(WATCH_S)
        wire.send(link, {"queue": self.name, "version": __version__, **identity.proof(link)})
        request, data = wire.receive(link, IDLE_S)
        if request["request"] == "work":
            self._serve_worker(link, request)
            return
        with self._admitting:
            if self._has_ended:
                return
            self._clients.add(link)
        self.has_been_called = True
        try:
            folder = self._folder / "files"
            requests = Requests(link, self.scheduler, self._callbacks, folder, self._ready)
            while True:
                self._answer(requests, link, request, data)
                request, data = wire.receive(link, IDLE_S)
        finally:
            self._clients.discard(link)

    def _answer(self, requests: Requests, link: Link, request: wire.Message, data: bytes) -> None:
        try:
            if (name := request["request"]) == "retire":
                self.is_asked_to_stop = not (jobs := self.scheduler.unfinished())
                wire.send(link, {"answer": jobs})
            elif name.startswith("_") or name not in vars(Requests):
                raise InputError(f"The queue does not know the request {name!r}.")
            else:
                getattr(requests, name)(request, data)
        except sqlite3.OperationalError as error:
            wire.send(link, {"error": self._unwritable(error), "exit_code": 1})
        except ClusterError as error:
            wire.send(link, {"error": str(error), "exit_code": error.exit_code})

    def _serve_worker(self, link: Link, hello: wire.Message) -> None:
        """Until the worker's connection ends."""
        sender, ends = wire.Sender(link), (link.sock.getpeername(), link.sock.getsockname())
        line = WorkerLink(sender.send, sender.close, *(str(plain_address(end[0])) for end in ends))
        member, unacknowledged = self.scheduler.connect(hello, line), 0
        heard, acknowledged_at = 0, time.monotonic()
        try:
            while True:
                message, data = wire.receive(link)
                if message["kind"] != "beat":
                    if not self._is_stored(member, message, data):
                        self._await_room(link, member, message, data)
                        return
                    heard, unacknowledged = message["number"], unacknowledged + len(data) + 1
                is_due = time.monotonic() - acknowledged_at > wire.BEAT_S
                if unacknowledged > ACK_BYTES or is_due or message["kind"] == "leaving":
                    sender.send({"kind": "heard", "heard": heard})
                    unacknowledged, acknowledged_at = 0, time.monotonic()
        finally:
            self.scheduler.disconnect(member)
            sender.close()

    def _is_stored(self, member: Member, message: wire.Message, data: bytes) -> bool:
        try:
            self.scheduler.hear(member, message, data)
        except StoreFull as error:
            self.scheduler.stall(member, str(error))
        except sqlite3.OperationalError as error:
            self.scheduler.stall(member, self._unwritable(error))
        else:
            return True
        return False

    def _await_room(self, link: Link, member: Member, message: wire.Message, data: bytes) -> None:
        """Retry until stored. Later messages are dropped, and resent when the worker reconnects."""
        while True:
            wire.receive(link)
            if self._is_stored(member, message, data):
                return

    def _unwritable(self, error: sqlite3.Error) -> str:
        return f"The queue cannot write to {self._folder / STORE}: {error}. {HOW_TO_FREE}"

    def _ready(self, with_frameworks: bool) -> None:
        with self._probing:
            if with_frameworks and not self._is_probed:
                found, self._is_probed = resources.detect(), True
                self._worker.resources = found
                with self.scheduler.changed:
                    members = self.scheduler.pool.members
                    members[self._worker.id].resources = found
                    self.scheduler.store.update(
                        "workers", {"id": self._worker.id}, resources=vars(found)
                    )

    def _hang_up(self) -> None:
        for link in self._links.copy():
            link.close()

    def _close_store(self) -> None:
        with contextlib.suppress(sqlite3.Error):
            drop_inputs(self.scheduler, self._folder / "files")
        with self.scheduler.changed:
            self.scheduler.store.close()
            self.scheduler.changed.notify_all()


def _only_one(*, is_private: bool) -> contextlib.AbstractContextManager[object]:
    """The lock that allows one queue per state folder. Waits briefly for one that is ending."""
    lock = filelock.FileLock(state_folder() / "queue.lock", thread_local=False)
    for _ in range(100):
        with contextlib.suppress(filelock.Timeout):
            return lock.acquire(0.05, poll_interval=0.01)
        if (other := contact.noted(contact.HERE)) and (is_private or not other.is_private):
            break
    raise Busy("A queue is already running on this machine. `mlxcluster stop` ends it.")
