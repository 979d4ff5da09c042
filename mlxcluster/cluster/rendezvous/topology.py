"""The topology probe: choosing a route for each pair of ranks, and an order for the ring."""

import itertools
import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

from mlxcluster.cluster.rendezvous.protocol import Rendezvous
from mlxcluster.errors import PeerLost
from mlxcluster.transport.frames import Refusal
from mlxcluster.transport.handshake import plain_address
from mlxcluster.transport.interfaces import Interface, is_loopback
from mlxcluster.transport.link import Link
from mlxcluster.transport.listener import RankListener
from mlxcluster.transport.routes import LOOPBACK, Route, candidates, measure, probe

# In bytes a second, for ranks on one machine. A pair that was not measured has 0.
LOCAL_SPEED = 1e12
# World sizes with few enough pairs to measure them all.
MEASURED_SIZES = range(2, 17)
SEARCHED_SIZE = 8
# Measurements are rough. Less than this factor is not a reason to reorder.
CLEARLY = 2.0


class HostInfo(NamedTuple):
    host: str
    port: int
    interfaces: list[Interface]


class Edge(NamedTuple):
    """How `caller` reaches `callee`."""

    caller: int
    callee: int
    route: Route
    addresses: tuple[str, str]  # The caller's and the callee's.
    speed: float


@dataclass(frozen=True)
class Topology:
    """The hosts, and a route for each pair of ranks. It is the same on every rank."""

    hosts: list[HostInfo]
    paths: dict[frozenset[int], Edge]

    @property
    def is_one_machine(self) -> bool:
        return all(is_loopback(end) for path in self.paths.values() for end in path.addresses)

    def routes_from(self, rank: int) -> dict[int, Route]:
        return {path.callee: path.route for path in self.paths.values() if path.caller == rank}

    def address(self, rank: int, towards: int) -> str:
        path = self.paths[frozenset((rank, towards))]
        return path.addresses[path.callee == rank]

    def interface(self, rank: int, towards: int) -> Interface | None:
        address = self.address(rank, towards)
        return next((x for x in self.hosts[rank].interfaces if x.address == address), None)

    def speeds(self) -> list[list[float]]:
        ranks = range(len(self.hosts))
        return [
            [self.paths[frozenset((a, b))].speed if a != b else LOCAL_SPEED for b in ranks]
            for a in ranks
        ]


def probe_topology(
    listener: RankListener, rendezvous: Rendezvous, mine: Sequence[Interface]
) -> Topology:
    """The higher rank of a pair dials the lower one or, if that fails, the other way round."""
    me = listener.me
    hosts = [
        HostInfo(host, port, [Interface(*face) for face in faces])
        for host, port, faces in rendezvous.share([socket.gethostname(), listener.port, mine])
    ]
    paths: dict[frozenset[int], Edge] = {}

    def reach(rank: int) -> dict[Route, Link]:
        host_info, known = hosts[rank], rendezvous.route_to_leader if rank == 0 else None
        addresses = [face.address for face in host_info.interfaces]
        tiers = candidates(
            mine, addresses, host_info.port, same_name=host_info.host == hosts[me.rank].host
        )
        for tier in (*tiers[:2], [known] if known else [], *tiers[2:]):
            try:
                if links := probe(me, rank, tier):
                    return links
            except Refusal:
                continue  # Another job's rank answered at that address.
        return {}

    for callees in (range(me.rank), range(me.rank + 1, me.size)):
        wanted = [rank for rank in callees if frozenset((me.rank, rank)) not in paths]
        with ThreadPoolExecutor(16) as pool:
            reached = dict(zip(wanted, pool.map(reach, wanted), strict=True))
        found = [_fastest(listener, r, hosts[r], links) for r, links in reached.items() if links]
        for caller, callee, route, (near, far), speed in itertools.chain(*rendezvous.share(found)):
            paths[frozenset((caller, callee))] = Edge(
                caller, callee, Route(*route), (near, far), speed
            )
    for a, b in itertools.combinations(range(me.size), 2):
        if frozenset((a, b)) not in paths:
            who = (f"rank {rank} ({_whereabouts(hosts[rank])})" for rank in (a, b))
            raise PeerLost(
                b,
                f"{' and '.join(who)} cannot reach each other. Every pair of ranks needs a network "
                "in common, and no firewall between them.",
            )
    return Topology(hosts, paths)


def _fastest(
    listener: RankListener, rank: int, host_info: HostInfo, links: dict[Route, Link]
) -> Edge:
    names = {face.address: face.name for face in host_info.interfaces}
    # Of an interface's addresses, the first will do.
    distinct = {(names.get(r.host, r.host), r.source): r for r in reversed(links)}
    routes = [route for route in links if route in distinct.values()]
    if routes[0].host == LOOPBACK:
        speeds = {routes[0]: LOCAL_SPEED}
    elif len(routes) > 1 or listener.me.size in MEASURED_SIZES:
        speeds = {route: measure(links[route]) for route in routes}
    else:
        speeds = {routes[0]: 0.0}
    best = max(speeds, key=speeds.__getitem__)
    near = str(plain_address(links[best].sock.getsockname()[0]))
    for link in links.values():
        link.close()
    return Edge(listener.me.rank, rank, best, (near, best.host.partition("%")[0]), speeds[best])


def _whereabouts(host_info: HostInfo) -> str:
    faces = [face for face in host_info.interfaces if not face.is_scoped] or host_info.interfaces
    return ", ".join([host_info.host, *(face.address for face in faces)])


def order_ring(speeds: Sequence[Sequence[float]]) -> tuple[list[int], bool]:
    """The ranks around the ring, and whether any pair is about as fast as its neighbours are.

    A ring is as fast as its slowest link. A machine's ranks sit together, in their own order,
    unless another ring is clearly faster.
    """
    ranks = list(range(len(speeds)))

    def slowest(ring: Sequence[int]) -> float:
        return min(speeds[a][b] for a, b in zip(ring, [*ring[1:], ring[0]], strict=True))

    def nearest_first(start: int) -> list[int]:
        ring = [start]
        while left := [rank for rank in ranks if rank not in ring]:
            ring.append(max(left, key=speeds[ring[-1]].__getitem__))
        return ring

    ring = sorted(ranks, key=lambda rank: speeds[rank].index(LOCAL_SPEED))
    if len(ranks) in MEASURED_SIZES:
        every = ([0, *rest] for rest in itertools.permutations(ranks[1:]))
        rivals = every if len(ranks) <= SEARCHED_SIZE else map(nearest_first, ranks)
        if slowest(best := max(rivals, key=slowest)) > CLEARLY * slowest(ring):
            ring = best
    return ring, CLEARLY * min(map(min, speeds)) >= slowest(ring)
