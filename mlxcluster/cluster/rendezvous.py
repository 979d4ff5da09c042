"""From a seat to a group: find rank 0, survey the network, connect, and choose a transport."""

import contextlib
import hashlib
import importlib
import itertools
import json
from collections.abc import Sequence
from typing import Any, Protocol

from mlxcluster.cluster.keys import Secret, shared_secret
from mlxcluster.cluster.meeting import Meeting
from mlxcluster.cluster.placement import LinkSettings, Slot
from mlxcluster.cluster.seat import Seat
from mlxcluster.cluster.survey import Network, order_ring, survey
from mlxcluster.cluster.transports import choose_transport
from mlxcluster.collectives import Group
from mlxcluster.collectives.team import Team
from mlxcluster.errors import InputError
from mlxcluster.transport.connect import Peer, connect
from mlxcluster.transport.door import Door
from mlxcluster.transport.handshake import Membership
from mlxcluster.transport.interfaces import Interface, interfaces, with_scopes
from mlxcluster.transport.mesh import Mesh
from mlxcluster.transport.routes import LOOPBACK, Route, candidates

# A program may close its group and make another, which must not meet the first one's ranks.
_meetings = itertools.count()


class Board(Protocol):
    """Where a launcher lets rank 0 leave its address."""

    def post(self, topic: str, value: Any) -> None: ...
    def read(self, topic: str) -> Any: ...


def join(seat: Seat, settings: LinkSettings, slot: Slot) -> Group:
    """This process's group. A lone rank opens no port, and the others close theirs once met."""
    if seat.size == 1:
        return Group(None, slot.backend, slot.device)
    seat.take()
    given = seat.ticket and seat.ticket.secret
    secret = Secret(given.encode()) if given else shared_secret()
    job = hashlib.sha256(json.dumps([seat.job, next(_meetings)]).encode()).hexdigest()[:16]
    me = Membership(seat.rank, seat.size, secret.value, job, encrypt=settings.encrypt)
    with contextlib.closing(_open_door(me, seat)) as door:
        return assemble(door, seat, settings, slot, key_is_new=secret.is_new)


def assemble(
    door: Door, seat: Seat, settings: LinkSettings, slot: Slot, *, key_is_new: bool = False
) -> Group:
    if seat.size == 1:
        return Group(None, slot.backend, slot.device)
    network, peers = _meet(door, seat, settings.startup_timeout, key_is_new)
    door.close()
    mesh = Mesh(door.me, peers, timeout_s=settings.timeout, stall_timeout_s=settings.stall_timeout)
    ring, even_links = order_ring(network.speeds())
    team = Team(mesh, range(seat.size), ring, even_links=even_links)
    with contextlib.ExitStack() as on_error:
        group = on_error.enter_context(Group(team, slot.backend, slot.device))
        choose_transport(group, seat, network, ring, settings)
        on_error.pop_all()
    return group


def _open_door(me: Membership, seat: Seat) -> Door:
    ports = (seat.ports if seat.rank == 0 else ()) or (0,)
    try:
        return Door(me, ports, loopback_only=seat.one_host)
    except OSError as error:
        raise InputError(
            f"rank {seat.rank} cannot listen on port {ports[-1]}: {error.strerror}. "
            "Set MASTER_PORT, on every rank, to one that is free."
        ) from error


def _meet(
    door: Door, seat: Seat, timeout_s: float, key_is_new: bool
) -> tuple[Network, dict[int, Peer]]:
    mine = [] if seat.one_host else interfaces()
    board, topic = None if seat.ports else _board(seat, timeout_s), f"door-{door.me.job}"
    meeting, failure = Meeting(door, timeout_s), None
    try:
        if seat.rank > 0:
            meeting.attend(lambda: _routes_to_leader(seat, mine, board and board.read(topic)))
        else:
            if board:
                board.post(topic, [door.port, [face.address for face in mine]])
            meeting.host(key_is_new=key_is_new)
        network = survey(door, meeting, mine)
        return network, connect(door, network.routes_from(seat.rank), timeout_s)
    except BaseException as error:
        failure = error
        raise
    finally:
        meeting.close(failure)


def _board(seat: Seat, timeout_s: float) -> Board:
    if seat.ticket:
        return seat.ticket
    return importlib.import_module("mlxcluster.backends.torch.engine").LauncherStore(timeout_s)


def _routes_to_leader(seat: Seat, mine: Sequence[Interface], posted: Any) -> list[Route]:
    if not posted:
        hosts = [way for host in seat.hosts for way in with_scopes(host, mine)]
        return [Route(host, port, seat.source) for host in hosts for port in seat.ports]
    port, addresses = posted
    if seat.one_host:
        return [Route(LOOPBACK, port)]
    here, beside, routed, scoped = candidates(mine, addresses, port, same_name=True)
    return [*here, *(beside or routed or scoped), *(Route(host, port) for host in seat.hosts)]
