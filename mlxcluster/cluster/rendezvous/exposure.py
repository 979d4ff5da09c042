"""Whether a communicator's connections would be out of other machines' sight and reach.

Communicators neither encrypt nor authenticate. They also leave routing to the system, so it is not
enough that our own sockets have found a cable between two ranks.
"""

from collections.abc import Iterable
from typing import NamedTuple

from mlxcluster.cluster.rendezvous.topology import Topology
from mlxcluster.collectives import Group
from mlxcluster.transport.interfaces import THUNDERBOLT, Interface, is_loopback
from mlxcluster.transport.tcp import source_address


class Connection(NamedTuple):
    caller: int
    listener: int
    address: str  # Where the listener's port is.


def are_private(connections: Iterable[Connection], group: Group, topology: Topology) -> bool:
    """Whether each stays on one machine or on a Thunderbolt cable. A collective."""
    seen_from_here = all(
        is_loopback(connection.address) or _is_on_cable(connection, group.rank, topology)
        for connection in connections
    )
    return all(group.gather_json(seen_from_here))


def _is_on_cable(connection: Connection, rank: int, topology: Topology) -> bool:
    """Only a connection's own ends can tell which way their systems would send its packets."""
    caller, listener, address = connection
    sources = [port.address for port in _thunderbolt(topology, caller) if port.is_beside(address)]
    if not sources or address not in [port.address for port in _thunderbolt(topology, listener)]:
        return False
    if rank == caller:
        return source_address(address) in sources
    return rank != listener or all(source_address(source) == address for source in sources)


def _thunderbolt(topology: Topology, rank: int) -> list[Interface]:
    return [face for face in topology.hosts[rank].interfaces if face.kind == THUNDERBOLT]
