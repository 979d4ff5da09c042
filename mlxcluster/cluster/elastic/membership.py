"""Membership gossip: nodes exchange statuses, on connections separate from any group's.

A thread always answers, so a busy node can be told from a dead one. A node dials only during a view
change, or while it looks for missing nodes. Each exchange carries both statuses, so it is enough
that one of two nodes can reach the other.
"""

import contextlib
import socket
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from mlxcluster.cluster.elastic.quorum import NodeInfo, Status, are_rivals
from mlxcluster.transport.frames import FrameError
from mlxcluster.transport.handshake import Identity, handshake
from mlxcluster.transport.interfaces import interfaces
from mlxcluster.transport.link import Link
from mlxcluster.transport.listener import STRANGER_TIMEOUT_S, Listener
from mlxcluster.transport.routes import Route, candidates, probe
from mlxcluster.transport.tcp import call

MAX_STATUS_BYTES = 1 << 22
# The interval between unchanged statuses, and the timeout of an answer.
REPEAT_S, ANSWER_S = 0.25, 5.0
FRESH_S = 2.0
# The retry interval of a working node, which may keep dialing for days.
IDLE_REPEAT_S = 2.0
FAREWELL_S = 1.0


@dataclass(frozen=True)
class Heard:
    status: Status
    at: float

    @property
    def is_fresh(self) -> bool:
        return time.monotonic() - self.at < FRESH_S


def gossip_identity(key: str) -> Identity:
    """Ranks change with the view, so for gossip every node is rank 0."""
    return Identity(0, 1, bytes.fromhex(key), "membership", encrypt=True)


class Membership:
    def __init__(self, key: str, node: str, precedence: int, *, loopback_only: bool) -> None:
        self.heard: dict[str, Heard] = {}
        self.gone: set[str] = set()
        # Nodes whose connection was closed or refused, which means that the process has ended.
        self.hung_up: set[str] = set()
        # For each node, the last route that worked.
        self.routes: dict[str, Route] = {}
        # Called on hearing that the run has ended in a view without this node.
        self.on_excluded: Callable[[], None] = lambda: None
        self._id, self._loopback_only = gossip_identity(key), loopback_only
        self._wanted: dict[str, NodeInfo] = {}
        self._dialers: dict[str, threading.Thread] = {}
        self._in_call: set[str] = set()
        self._told: dict[str, Status] = {}
        self._links: set[Link] = set()
        self._changed = threading.Condition()
        self._closed = False
        self._listener = Listener([0], self._answer, loopback_only=loopback_only)
        info = NodeInfo(node, socket.gethostname(), self._listener.port, (), precedence)
        self.mine = Status(info, "working")
        self.look_up_addresses()

    def look_up_addresses(self) -> None:
        """A laptop that wakes may have new ones."""
        found = [] if self._loopback_only else [face.address for face in interfaces()]
        self.update(info=replace(self.mine.info, addresses=found))

    def update(self, **changes: Any) -> Status:
        with self._changed:
            hears = sorted(node for node, heard in self.heard.copy().items() if heard.is_fresh)
            known: Any = {"gone": sorted(self.gone), "hears": hears, "calls": sorted(self._in_call)}
            if (status := replace(self.mine, **known | changes)) != self.mine:
                self.mine = status
                self._changed.notify_all()
        return status

    def fresh(self) -> dict[str, Status]:
        return {node: heard.status for node, heard in self.heard.copy().items() if heard.is_fresh}

    def forget_all_but(self, members: Collection[str]) -> None:
        """Drop stale statuses of another side, which would pass for the newest view."""
        with self._changed:
            self.heard = {
                node: heard
                for node, heard in self.heard.items()
                if node in members or (heard.is_fresh and node not in self.gone)
            }

    def gossip_with(self, infos: Iterable[NodeInfo]) -> None:
        """Keep dialing these nodes, and no others."""
        with self._changed:
            self._wanted = {c.node: c for c in infos if c.node not in {*self.gone, self.mine.node}}
            for node in self._wanted.keys() - self._dialers.keys():
                caller = threading.Thread(
                    target=self._call, args=[node], name="membership", daemon=True
                )
                self._dialers[node] = caller
                caller.start()
            self._changed.notify_all()

    def close(self, tell: Sequence[NodeInfo]) -> None:
        """Close once the nodes in `tell` have our final status, or prove unreachable."""
        last, deadline = self.update(), time.monotonic() + FAREWELL_S
        self.gossip_with(tell)

        def is_settled(node: str) -> bool:
            has_it = node in self._told and self._told[node].state == last.state
            return has_it or node in self.gone or node in self.hung_up

        while not all(map(is_settled, self._wanted)) and time.monotonic() < deadline:
            time.sleep(0.005)
        self._closed = True
        self._listener.close()
        self.gossip_with(())
        for link in self._links.copy():
            link.close()

    def _call(self, node: str) -> None:
        while True:
            with self._changed:
                if not (info := self._wanted.get(node)) or node in self.gone:
                    del self._dialers[node]
                    return
                info = self.heard[node].status.info if node in self.heard else info
            try:
                route, link = reach(self._id, info, self.routes.get(node))
                with self._holding(link):
                    while node in self._wanted:
                        link.send_object(asdict(told := self.update()), ANSWER_S)
                        if self._receive(link, ANSWER_S) != node:
                            raise FrameError("is another node")
                        self._told[node], self.routes[node] = told, route
                        with self._changed:
                            self._in_call.add(node)
                            if self.update() == told:
                                self._changed.wait(REPEAT_S)
            except (OSError, FrameError) as error:
                if isinstance(error, ConnectionError):
                    self.hung_up.add(node)
                time.sleep(REPEAT_S)
            finally:
                with self._changed:
                    self._in_call.discard(node)
            with self._changed:
                if node in self._wanted:
                    self._changed.wait_for(lambda: self.mine.state != "working", IDLE_REPEAT_S)

    def _answer(self, sock: socket.socket, address: str, trusted: Callable[[], None]) -> None:
        with contextlib.suppress(OSError, FrameError):
            link = handshake(sock, self._id, "", STRANGER_TIMEOUT_S).link
            trusted()
            with self._holding(link):
                while not self._closed:
                    node = self._receive(link, STRANGER_TIMEOUT_S)
                    link.send_object(asdict(told := self.update()), ANSWER_S)
                    self._told[node] = told

    def _receive(self, link: Link, timeout_s: float) -> str:
        message = link.receive_object(MAX_STATUS_BYTES, timeout_s)
        try:
            with self._changed:
                self.gone.update(message["gone"])
                if "info" not in message:  # From a launcher.
                    return ""
                status = Status.parse(message)
                if status.state in ("left", "failed", "done"):
                    self.gone.add(status.node)
                self.hung_up.discard(status.node)
                self.heard[status.node] = Heard(status, time.monotonic())
        except (KeyError, TypeError):
            raise FrameError("sent a malformed status") from None
        has_ended = status.state in ("failed", "done") and self.mine.state == "working"
        is_left_out = status.committed and self.mine.node not in status.committed.nodes
        if has_ended and is_left_out and not are_rivals(self.mine, status):
            self.on_excluded()
        return status.node

    @contextlib.contextmanager
    def _holding(self, link: Link) -> Iterator[None]:
        self._links.add(link)
        try:
            yield
        finally:
            self._links.discard(link)
            link.close()


def reach(me: Identity, info: NodeInfo, known: Route | None = None) -> tuple[Route, Link]:
    """Connect by the first route that answers. Raises OSError or FrameError if none does."""
    tiers = candidates(interfaces(), info.addresses, info.port, same_name=False)
    routes = [*([known] if known else []), *(route for tier in tiers for route in tier)]
    for found in probe(me, 0, list(dict.fromkeys(routes)), grace_s=0).items():
        return found
    if known:  # To tell a closed port from a machine that is out of reach.
        call(known.host, known.port, REPEAT_S).close()
    raise TimeoutError(f"{info.host} does not answer")


def announce_exit(key: str, node: str, members: Iterable[NodeInfo]) -> None:
    """A launcher reports that a node's process has ended. Gossip spreads it from any one member."""

    def tell(info: NodeInfo) -> None:
        with (
            contextlib.suppress(OSError, FrameError),
            contextlib.closing(reach(gossip_identity(key), info)[1]) as link,
        ):
            link.send_object({"gone": [node]}, ANSWER_S)
            link.receive_object(MAX_STATUS_BYTES, ANSWER_S)

    others = [info for info in members if info.node != node]
    tellers = [threading.Thread(target=tell, args=[info], daemon=True) for info in others]
    deadline = time.monotonic() + FAREWELL_S
    for teller in tellers:
        teller.start()
    for teller in tellers:
        teller.join(max(0.0, deadline - time.monotonic()))
