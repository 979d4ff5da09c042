"""Finding a queue and connecting to it. If there is none, a private one is started."""

import contextlib
import functools
import json
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import psutil

from mlxcluster import __version__
from mlxcluster.cluster import keys, pairing, peers
from mlxcluster.errors import ClusterError, InputError
from mlxcluster.jobs import identity, state_folder, wire
from mlxcluster.paths import NEUTRAL_FOLDER
from mlxcluster.transport.link import Link
from mlxcluster.transport.routes import CONNECT_S

# Files in the state folder that name the queue running here, and the one this machine joined.
HERE, JOINED = "here", "joined"
BROWSE_S, START_S = 3.0, 60.0
ADDRESS, CODE, FINGERPRINT = "MLXCLUSTER_QUEUE", "MLXCLUSTER_CODE", "MLXCLUSTER_FINGERPRINT"


class NoAnswer(ClusterError):
    """The queue is unreachable. A retry may help."""


@dataclass(frozen=True)
class Contact:
    host: str
    port: int
    code: str | None = None
    fingerprint: str | None = None
    is_here: bool = False
    # It serves only this machine, and only for as long as it is needed.
    is_private: bool = False

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def call(self) -> Link:
        """Connect. Raises NoAnswer, or another ClusterError if pairing or verification fails."""
        known = peers.known()
        try:
            with contextlib.ExitStack() as on_error:
                sock = socket.create_connection((self.host, self.port), CONNECT_S)
                link = pairing.initiate(on_error.enter_context(sock), self.code).link
                link.send_object({"for": "jobs"}, wire.SILENCE_S)
                verify_queue(link, wire.receive(link)[0], self.fingerprint, known)
                on_error.pop_all()
                return link
        except pairing.NeedsCode as error:
            why = "That is not its token" if self.code else "This machine is not paired with it"
            raise type(error)(
                f"Cannot use the queue at {self}. {why}. Give the token that `mlxcluster up` "
                f"shows, as {CODE} or to mlxcluster.connect()."
            ) from None
        except wire.LOST as error:
            problem = getattr(error, "strerror", None) or error
            raise NoAnswer(
                f"No queue answers at {self} ({problem}). Is `mlxcluster up` running there?"
            ) from None


def verify_queue(
    link: Link, greeting: Mapping[str, Any], pinned: str | None, known: list[peers.Peer]
) -> Contact:
    """Check the queue's fingerprint and version, and return its contact.

    If it is an impostor, the pairings made since `known` are undone.
    """
    found = identity.proven(link, greeting)
    if pinned and found != pinned:
        if strangers := {peer.node for peer in peers.known() if peer not in known}:
            peers.forget(strangers)
        raise InputError(
            f"The machine that answered has the fingerprint {found or 'of no queue'}, and not "
            f"{pinned}. Nothing was sent to it. Check the address, and what `mlxcluster up` shows."
        )
    if greeting.get("version") != __version__:
        raise ClusterError(
            f"This machine has mlxcluster {__version__}, and the queue {greeting.get('version')}. "
            "Install one release on both."
        )
    return replace(_other_end(link.sock), fingerprint=found)


def pinned(typed: str | None) -> str | None:
    text = typed or os.environ.get(FINGERPRINT, "").strip()
    return identity.plain_fingerprint(text) if text else None


def find(target: str, given: Contact | None = None) -> Contact:
    here = noted(HERE)
    if target != "local":
        if not given and (address := os.environ.get(ADDRESS, "").strip()):
            given = at(address)
        if found := given or (here if here and not here.is_private else noted(JOINED)):
            return found
    if target == "cluster":
        return at(None)
    return here or _start_private()


def at(address: str | None, code: str | None = None, fingerprint: str | None = None) -> Contact:
    """By HOST:PORT, by its name, or with None the only queue nearby."""
    from mlxcluster.cluster.discovery.mdns import parse_endpoint

    endpoint = parse_endpoint(address or "")
    contact = Contact(endpoint.addresses[0], endpoint.port) if endpoint else _nearby(address)
    code = code or os.environ.get(CODE) or None
    return replace(contact, code=code, fingerprint=pinned(fingerprint))


@contextlib.contextmanager
def noting(name: str, contact: Contact) -> Iterator[None]:
    """Record the contact in the state folder for this machine's other processes."""
    path = state_folder() / f"{name}-{os.getpid()}.json"
    keys.write_private(path, {"began": psutil.Process().create_time(), "contact": asdict(contact)})
    try:
        yield
    finally:
        path.unlink(missing_ok=True)


def noted(name: str) -> Contact | None:
    for path in state_folder().glob(f"{name}-*.json"):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            note = json.loads(path.read_bytes())
            if _is_alive(int(path.stem.rpartition("-")[2]), note["began"]):
                return Contact(**note["contact"])
            path.unlink()
    return None


def _is_alive(pid: int, began: float) -> bool:
    """Compares start times, since pids are reused. Setting the clock shifts those a little."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        return abs(process.create_time() - began) < 60 and process.status() != psutil.STATUS_ZOMBIE
    return False


@functools.cache
def _nearby(name: str | None) -> Contact:
    from mlxcluster.cluster.discovery.mdns import NO_MULTICAST, QUEUE, Browser
    from mlxcluster.cluster.launch import dialing

    with contextlib.closing(Browser()) as browser:
        for _ in range(round(BROWSE_S)):
            time.sleep(1.0)
            queues = [cluster for cluster in browser.clusters() if cluster.state == QUEUE]
            if found := [c for c in queues if not name or c.name.lower() == name.lower()]:
                break
    if not found:
        raise InputError(
            f"No queue{f' named {name}' * bool(name)} was found. Start one with `mlxcluster up`, "
            f"or set {ADDRESS} to the address that it shows. {NO_MULTICAST.partition(' Then')[0]}"
        )
    if len(found) > 1:
        options = ", ".join(f"{c.name} ({c.addresses[0]}:{c.port})" for c in found)
        raise InputError(f"Several queues are nearby: {options}. Set {ADDRESS} to one.")
    with dialing.first_to_answer(*found[0].endpoint) as sock:
        return _other_end(sock)


def _other_end(sock: socket.socket) -> Contact:
    """A link-local IPv6 address means nothing without its interface."""
    host, port, *more = sock.getpeername()
    return Contact(f"{host}%{more[1]}" if more and more[1] else host, port)


def _start_private() -> Contact:
    """Start a private queue. If several start at once, one wins and the others exit with 0."""
    deadline, process = time.monotonic() + START_S, None
    path = state_folder() / "private.log"
    while not (found := noted(HERE)):
        if process and process.poll():
            said = path.read_text("utf-8", "replace").strip()
            error = ClusterError(said or "The worker for this machine did not start.")
            error.exit_code = 2 if process.returncode == 2 else 1
            raise error
        if time.monotonic() > deadline:
            raise ClusterError(f"The worker for this machine did not start within {START_S:g} s.")
        if not process or process.poll() == 0:
            with path.open("wb") as log:
                process = subprocess.Popen(
                    [sys.executable, "-m", "mlxcluster.jobs.queue"],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    cwd=NEUTRAL_FOLDER,
                    env=os.environ | {"MLXCLUSTER_HOME": str(keys.home().absolute())},
                    start_new_session=True,
                )
            threading.Thread(target=process.wait, daemon=True).start()
        time.sleep(0.01)
    return found
