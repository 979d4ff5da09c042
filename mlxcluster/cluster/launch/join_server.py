"""A node's server for paired machines, which connect to join, watch or stop the run.

Every node of a job runs one and announces it, so the job can be found as long as any node is left.
"""

import contextlib
import logging
import shlex
import socket
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from mlxcluster.cluster import pairing, telemetry
from mlxcluster.cluster.discovery.mdns import Announcer, Cluster, printable
from mlxcluster.cluster.elastic.contacts import Contacts
from mlxcluster.cluster.launch import holders
from mlxcluster.cluster.launch.join_barrier import (
    MAX_MESSAGE_BYTES,
    SILENCE_S,
    AgentLink,
    JoinBarrier,
)
from mlxcluster.cluster.launch.spec import LaunchSpec
from mlxcluster.cluster.shipping import transfer
from mlxcluster.cluster.telemetry.registry import Snapshot
from mlxcluster.errors import ClusterError
from mlxcluster.transport.frames import FrameError
from mlxcluster.transport.handshake import WrongSecret
from mlxcluster.transport.interfaces import interfaces
from mlxcluster.transport.link import Link
from mlxcluster.transport.listener import Listener
from mlxcluster.transport.routes import LOOPBACK

log = logging.getLogger(__name__)

# Fixed where they are free, so that a firewall rule or a saved `join HOST:PORT` keeps working.
PORTS = (47470, 47471, 47472, 47473, 0)
SNAPSHOT_S = 1.0


def addresses_to_show(port: int) -> list[str]:
    real = [x.address for x in interfaces() if x.kind != "virtual"]
    shown = [x for x in real if ":" not in x] or [f"[{x}]" for x in real] or [LOOPBACK]
    return [f"{address}:{port}" for address in shown]


class JoinServer:
    def __init__(
        self,
        job: Mapping[str, Any],
        files: Mapping[str, Path],
        spec: LaunchSpec,
        code: str | None,
        barrier: JoinBarrier | None = None,
    ) -> None:
        """`spec` is for this node's own rank. Only the first node has a `barrier`."""
        self._job, self._files, self._spec, self._barrier = job, files, spec, barrier
        self._code, self._is_users_code = code or pairing.new_code(), bool(code)
        pairing.plain_code(self._code)
        self._guesses = pairing.Guesses()
        self._closing, self._watchers = threading.Event(), set[threading.Thread]()
        self._listener = Listener(PORTS, self._handle, loopback_only=False)
        self._announcer = Announcer(self._describe)

    def invite(self, opening: str) -> None:
        name, port = self._job["name"], self._listener.port
        addresses = " or ".join(map(shlex.quote, addresses_to_show(port)))
        log.info(
            f"{opening}\n    mlxcluster join {'' if ':' in name else shlex.quote(name)}\n"
            f"Pairing code: {'the one that you set' if self._is_users_code else self._code}\n"
            f"Without multicast: mlxcluster join {addresses}"
        )

    def close(self) -> None:
        self._listener.close()
        self._closing.set()
        deadline = time.monotonic() + SNAPSHOT_S
        for watcher in self._watchers.copy():  # Let them receive the final snapshot.
            watcher.join(max(0.0, deadline - time.monotonic()))
        self._announcer.close()

    def _describe(self) -> Cluster:
        job, port = self._job, self._listener.port
        size, host = job["wanted"], socket.gethostname()
        now = Cluster(job["name"], host, size, size, job["started_at"], port, run=job["run"])
        if contacts := Contacts.of(self._spec):
            nodes, state = contacts.view.nodes, "open" if contacts.takes_newcomers else "closed"
            rank, epoch = nodes.index(contacts.node), contacts.view.epoch
            return replace(now, nodes=len(nodes), state=state, rank=rank, epoch=epoch)
        if self._barrier and not self._barrier.is_full:
            return replace(now, nodes=self._barrier.nodes)
        return replace(now, state="closed", rank=0 if self._barrier else max(1, self._spec.rank))

    def _handle(self, sock: socket.socket, address: str, trusted: Callable[[], None]) -> None:
        with contextlib.closing(sock):
            try:
                key = self._job["file_key"]
                link, host, for_files = pairing.accept(
                    sock, address, self._code, self._guesses, file_key=key
                )
                trusted()
                if for_files:
                    holders.send(link, self._job, Path(self._spec.job_folder or ""))
                    return
                purpose = link.receive_object(MAX_MESSAGE_BYTES, SILENCE_S).get("for")
                if purpose == "work":
                    self._admit(AgentLink(link, printable(host)))
                elif purpose in ("watch", "stop"):
                    self._stream_snapshots(link, stop=purpose == "stop")
            except WrongSecret:
                log.warning(f"{address} gave a wrong code.")
            except (OSError, FrameError, ClusterError) as error:
                log.debug(f"Done with {address}: {error}")

    def _admit(self, agent: AgentLink) -> None:
        if self._describe().state != "closed":
            if not self._send_job(agent) or (self._barrier and self._barrier.receive(agent)):
                return
            if (contacts := Contacts.of(self._spec)) and contacts.takes_newcomers:
                alone = replace(self._spec, rank=0, size=1, contacts=asdict(contacts))
                agent.send({"spec": asdict(alone)})
                while agent.link.receive_object(MAX_MESSAGE_BYTES, SILENCE_S):
                    pass  # Until it hangs up, since a close with unread bytes may lose ours.
                return
        agent.send({"ended": f"it already has its {self._job['wanted']} nodes"})

    def _send_job(self, agent: AgentLink) -> bool:
        agent.link.send_object(self._job, transfer.TIMEOUT_S)
        try:
            problem = transfer.serve(agent.link, self._files).get("problem")
        except FileNotFoundError as error:
            problem = f"{error.filename} has been removed since the job started. Put it back."
        if problem:
            log.warning(f"{agent.host} cannot take part: {problem}")
        return not problem

    def _stream_snapshots(self, link: Link, *, stop: bool) -> None:
        self._watchers.add(threading.current_thread())
        try:
            snapshot = None
            while True:
                is_last, before, snapshot = self._closing.is_set(), snapshot, self._snapshot()
                if self._barrier and not self._barrier.is_full and not snapshot:
                    # It ended before all nodes came.
                    snapshot = before and before | {"state": "stopped"}
                if stop and snapshot:
                    telemetry.request_stop(snapshot["id"])
                link.send_object({"snapshot": snapshot}, SILENCE_S)
                if is_last:
                    return
                self._closing.wait(SNAPSHOT_S)
        finally:
            self._watchers.discard(threading.current_thread())

    def _snapshot(self) -> Snapshot | None:
        found = telemetry.snapshot(self._job["run"]) or telemetry.while_waiting()
        contacts = Contacts.of(self._spec)
        has_left = found and found["state"] in ("stopped", "killed")
        # A node that left an elastic run must not report the run as ended.
        return None if has_left and contacts and not contacts.is_over else found
