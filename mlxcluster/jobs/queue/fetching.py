"""Answering a fetch. Outputs that a worker holds pass through, and never touch the queue's disk."""

import contextlib
import itertools
import json
import queue
import secrets
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

from mlxcluster.cluster.shipping import transfer
from mlxcluster.disk import numbered_names
from mlxcluster.errors import ClusterError
from mlxcluster.jobs import files, wire
from mlxcluster.jobs.queue.scheduler import Scheduler
from mlxcluster.jobs.wire import Message
from mlxcluster.transport.frames import FrameError
from mlxcluster.transport.link import Link

# A node, and a file's place among its outputs.
Origin = tuple[int, str]


class Callbacks:
    """Workers have no port, so the queue orders one to connect again, matched by a nonce."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._expected: dict[str, queue.SimpleQueue[tuple[Link, threading.Event]]] = {}

    @contextlib.contextmanager
    def of_holder(self, note: Message, *, lists: bool) -> Iterator[tuple[Link, bytes]]:
        """A link on which to ask for those outputs, and their listing if that was asked for."""
        with self._scheduler.changed:
            member = self._scheduler.held.holder(note["run"])
            if not (line := member and member.line):
                raise ClusterError("It is not working for this queue now, or they were removed.")
        nonce = secrets.token_hex(16)
        calls = self._expected[nonce] = queue.SimpleQueue()
        line.send({"kind": "hand_over", "run": note["run"], "nonce": nonce, "lists": lists}, b"")
        try:
            link, done = calls.get(timeout=wire.SILENCE_S)
        except queue.Empty:
            raise ClusterError("It does not answer.") from None
        finally:
            del self._expected[nonce]
        try:
            reply, listing = wire.receive(link, wire.ANSWER_S)
            if "error" in reply:
                raise ClusterError(reply["error"])
            yield link, listing
        finally:
            link.close()
            done.set()

    def answer(self, nonce: str, link: Link) -> None:
        """Hand a worker's connection to the fetch that waits for it. Returns when that is done."""
        if calls := self._expected.get(nonce):
            calls.put((link, done := threading.Event()))
            while not done.wait(wire.SILENCE_S) and calls.empty():
                pass


class Fetch:
    def __init__(self, scheduler: Scheduler, callbacks: Callbacks, job: int, folder: Path) -> None:
        """`folder` has one for each node that delivered."""
        self._scheduler, self._callbacks, self._job = scheduler, callbacks, job
        self._stored = {int(path.name): files.collect(path) for path in folder.glob("[0-9]*")}
        self._listings = {node: bundle.listing() for node, bundle in self._stored.items()}
        with scheduler.changed:
            self._held = {note["node"]: note for note in scheduler.held.of(job)}

    def serve(self, link: Link, state: str, home: str) -> None:
        """`home` is where the client will put them."""
        missing = [text for note in self._held.values() if (text := self._list(note, home))]
        origins = {
            place: (node, there)
            for place, (node, there) in merge(self._listings).items()
            if node in self._stored or "home" not in self._held[node]
        }
        runnable = {(node, x) for node, its in self._listings.items() for x in its["runnable"]}
        listing = {
            "files": {x: self._listings[n]["files"][there] for x, (n, there) in origins.items()},
            "runnable": [place for place, origin in origins.items() if origin in runnable],
        }
        answer = {"id": self._job, "state": state, "missing": missing}
        wire.send(link, {"answer": answer}, json.dumps(listing).encode())
        for node, wanted in itertools.groupby(_wanted(link, origins), lambda origin: origin[0]):
            self._send(link, node, (there for _, there in wanted))
        # The client has them all. With a node missing, a later fetch may name them otherwise.
        for note in () if missing else self._held.values():
            if "home" not in note:
                self._scheduler.mark_home(note, home, self._listings[note["node"]])

    def _list(self, note: Message, home: str) -> str | None:
        """Get the listing of held outputs. Returns the reason if they are unavailable."""
        if (node := note["node"]) in self._stored:
            return None
        whose = f"Job {self._job}'s outputs from {note['worker']}"
        if "home" in note:
            self._listings[node] = note["listing"]  # So that the others keep their names.
            is_known = note["home"] == home
            return None if is_known else f"{whose} went to {note['home']}. No other copy is kept."
        try:
            with self._callbacks.of_holder(note, lists=True) as (_, listing):
                self._listings[node] = json.loads(listing)
        except (ClusterError, *wire.LOST) as error:
            why = error if isinstance(error, ClusterError) else "The connection to it broke."
            again = f"To try again: mlxcluster job fetch {self._job}"
            return f"{whose} were left there, in {note['path']}. {why} {again}"
        return None

    def _send(self, link: Link, node: int, places: Iterator[str]) -> None:
        if node in self._stored:
            for place in places:
                transfer.send_file(link, self._stored[node].files[place])
            return
        try:
            with self._callbacks.of_holder(self._held[node], lists=False) as (worker, _):
                for place in places:
                    transfer.pass_on(worker, place, link)
        # The client expects bytes. It retries, and then gets the error.
        except ClusterError as error:
            raise ConnectionResetError(str(error)) from error


def merge(listings: Mapping[int, Message]) -> dict[str, Origin]:
    """The nodes' outputs. Where two differ under one name, the later's goes into node-N/."""
    origins: dict[str, Origin] = {}
    folders: set[PurePosixPath] = set()

    def is_taken(path: PurePosixPath) -> bool:
        return path in folders or any(str(x) in origins for x in (path, *path.parents))

    for node, listing in sorted(listings.items()):
        for place, facts in listing["files"].items():
            path, first = PurePosixPath(place), origins.get(place)
            if first and listings[first[0]]["files"][first[1]] == facts:
                continue
            inner = path.relative_to(files.OUTPUTS)
            # A job may have written a node-N/ of its own.
            own = (PurePosixPath(files.OUTPUTS, x, inner) for x in numbered_names(f"node-{node}"))
            path = next(x for x in itertools.chain([path], own) if not is_taken(x))
            origins[str(path)] = node, place
            folders.update(path.parents)
    return origins


def _wanted(link: Link, origins: Mapping[str, Origin]) -> Iterator[Origin]:
    while "want" in (message := link.receive_object(transfer.MAX_MESSAGE_BYTES, wire.ANSWER_S)):
        if (origin := origins.get(str(message["want"]))) is None:
            raise FrameError("asked for a file that is not the job's")
        yield origin
