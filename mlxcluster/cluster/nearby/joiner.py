"""`mlxcluster join`, once a cluster is chosen: pair, fetch the job, and run one rank of it."""

import contextlib
import json
import logging
import queue
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlxcluster import __version__, paths
from mlxcluster.cluster import keys
from mlxcluster.cluster.agent import stand_in
from mlxcluster.cluster.nearby import pairing, shipping
from mlxcluster.cluster.nearby.discovery import printable
from mlxcluster.cluster.nearby.lobby import MAX_MESSAGE_BYTES, SILENCE_S, Joiner
from mlxcluster.cluster.supervisor import private_folder
from mlxcluster.cluster.ticket import Ticket
from mlxcluster.errors import ClusterError
from mlxcluster.transport.frames import FrameError
from mlxcluster.transport.handshake import plain_address
from mlxcluster.transport.link import Link
from mlxcluster.transport.routes import CONNECT_S

log = logging.getLogger(__name__)

BEAT_S = 2.0


class Unreachable(ClusterError):
    pass


def pair(addresses: Sequence[str], port: int, code: str | None) -> pairing.Paired:
    where = f"{addresses[0]}:{port}"
    sock = _first_to_answer(addresses, port)
    try:
        return pairing.call_starter(sock, code)
    except (OSError, FrameError, ClusterError) as error:
        sock.close()
        if isinstance(error, ClusterError):
            raise
        if isinstance(error, FrameError):
            raise ClusterError(f"Cannot pair with {where}: it {error}.") from None
        raise Unreachable(f"Cannot pair with {where}: {error}.") from None


def take_part(paired: pairing.Paired, entry: str) -> None:
    """Returns when the job has ended well. `entry` is this node's backend and device."""
    link, host = paired.link, printable(paired.host)
    (jobs := keys.home() / "jobs").mkdir(mode=0o700, parents=True, exist_ok=True)
    with contextlib.closing(link), tempfile.TemporaryDirectory(dir=jobs) as folder:
        try:
            job = link.receive_object(MAX_MESSAGE_BYTES, shipping.TIMEOUT_S)
            if "ended" in job:
                raise ClusterError(f"Cannot join the job on {host}: {job['ended']}.")
            _prepare(link, job, Path(folder))
        except (OSError, FrameError) as error:
            raise Unreachable(f"Fetching the job from {host} failed: {error}.") from None
        log.info(f"Joined {printable(job['name'])} on {host}.")
        if reason := _Rank(Joiner(link, host), job, Path(folder), entry).run():
            raise ClusterError(f"The job on {host} ended: {reason}")
    log.info("The job is done.")


def _prepare(link: Link, job: Mapping[str, Any], folder: Path) -> None:
    try:
        if job["version"] != __version__:
            raise ClusterError(
                f"It has mlxcluster {__version__}, and the first node {job['version']}. "
                "Install one release on both."
            )
        if missing := shipping.missing_packages(job):
            raise ClusterError(
                f"The job imports {', '.join(missing)}. Install that, and join again."
            )
        shipping.unpack(link, job, folder, log.info)
    except ClusterError as error:
        link.send_object({"problem": str(error)}, SILENCE_S)
        raise
    link.send_object({"ready": True}, SILENCE_S)


class _Rank:
    def __init__(self, starter: Joiner, job: Mapping[str, Any], folder: Path, entry: str) -> None:
        self._starter, self._job, self._folder, self._entry = starter, job, folder, entry
        self._orders: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._reason, self._ended = "", threading.Event()
        self._address = str(plain_address(starter.link.sock.getpeername()[0]))

    def run(self) -> str:
        """Why the job failed, or nothing."""
        for work in (self._listen, self._beat):
            threading.Thread(target=work, daemon=True).start()
        try:
            while not self._ended.is_set():
                with contextlib.suppress(queue.Empty):
                    if "ticket" in (order := self._orders.get(timeout=0.1)):
                        self._starter.tell({"exit": self._work(order["ticket"])})
            return self._reason
        except KeyboardInterrupt:
            self._starter.tell({"interrupted": True})
            raise
        finally:
            self._ended.set()

    def _work(self, given: dict[str, Any]) -> int:
        job, copies = self._job, self._job["copies"]
        here = shipping.inside(self._folder, job["working_folder"])
        here.mkdir(parents=True, exist_ok=True)
        places = {typed: str(shipping.inside(self._folder, x)) for typed, x in copies.items()}
        variables = job["variables"] | {paths.VARIABLE: json.dumps(places)}
        with private_folder() as board:
            ticket = replace(
                Ticket(**given), folder=board, entry=self._entry, leader_hosts=(self._address,)
            )
            log.info(f"Working as rank {ticket.rank} of {ticket.size}.")

            def start() -> "subprocess.Popen[bytes]":
                command = [sys.executable, "-m", "mlxcluster", *job["words"]]
                env = ticket.environment() | variables
                return subprocess.Popen(command, cwd=here, env=env, stdin=subprocess.DEVNULL)

            return stand_in(ticket, start, self._orders, self._starter.tell, job["save_s"])

    def _listen(self) -> None:
        nodes = 0
        try:
            while "ended" not in (
                message := self._starter.link.receive_object(MAX_MESSAGE_BYTES, SILENCE_S)
            ):
                if "nodes" not in message:
                    self._orders.put(message)
                elif nodes < (nodes := max(nodes, message["nodes"])) < self._job["wanted"]:
                    log.info(f"Waiting, with {nodes} of {self._job['wanted']} nodes.")
            self._reason = message["ended"]
        except (OSError, FrameError):
            self._reason = "the connection to it was lost."
        self._orders.put({"order": "stop"})
        self._ended.set()

    def _beat(self) -> None:
        while not self._ended.is_set():
            self._starter.tell({"alive": True})
            self._ended.wait(BEAT_S)


def _first_to_answer(addresses: Sequence[str], port: int) -> socket.socket:
    pool = ThreadPoolExecutor()
    calls = [pool.submit(socket.create_connection, (a, port), CONNECT_S) for a in addresses]
    pool.shutdown(wait=False)
    for call in as_completed(calls):
        if not call.exception():
            for other in (other for other in calls if other is not call):
                other.add_done_callback(_hang_up)
            return call.result()
    raise Unreachable(
        f"Nothing answers at {', '.join(addresses)}, port {port}. Check that the job still waits "
        "there, and that its firewall lets Python in."
    )


def _hang_up(call: "Future[socket.socket]") -> None:
    if not call.exception():
        call.result().close()
