"""From a rank environment to a group: rendezvous, probe the topology, connect, pick a transport."""

import contextlib
import hashlib
import importlib
import itertools
import json
from collections.abc import Sequence
from typing import Any, Protocol

from mlxcluster.cluster.keys import Secret, shared_secret
from mlxcluster.cluster.launch.rank_env import RankEnv
from mlxcluster.cluster.placement import LinkSettings, Placement
from mlxcluster.cluster.rendezvous.protocol import Rendezvous
from mlxcluster.cluster.rendezvous.topology import Topology, order_ring, probe_topology
from mlxcluster.cluster.rendezvous.transports import choose_transport
from mlxcluster.collectives import Group
from mlxcluster.collectives.team import Team
from mlxcluster.errors import InputError
from mlxcluster.transport.connect import Peer, connect
from mlxcluster.transport.handshake import Identity
from mlxcluster.transport.interfaces import Interface, interfaces, with_scopes
from mlxcluster.transport.listener import RankListener
from mlxcluster.transport.mesh import Mesh
from mlxcluster.transport.routes import LOOPBACK, Route, candidates

# A program may close its group and make another, which must not meet the first one's ranks.
_rendezvous_numbers = itertools.count()


class KeyValueStore(Protocol):
    """Where rank 0 publishes its address, if the launcher names no port."""

    def publish(self, topic: str, value: Any) -> None: ...
    def read(self, topic: str) -> Any: ...


def join(rank_env: RankEnv, settings: LinkSettings, placement: Placement) -> Group:
    """This process's group. A lone rank opens no port, and others close theirs once connected."""
    if rank_env.size == 1:
        return Group(None, placement.backend, placement.device)
    rank_env.take()
    given = rank_env.spec and rank_env.spec.secret
    secret = Secret(given.encode()) if given else shared_secret()
    job = hashlib.sha256(
        json.dumps([rank_env.job, next(_rendezvous_numbers)]).encode()
    ).hexdigest()[:16]
    me = Identity(rank_env.rank, rank_env.size, secret.value, job, encrypt=settings.encrypt)
    with contextlib.closing(_open_listener(me, rank_env)) as listener:
        return assemble(listener, rank_env, settings, placement, key_is_new=secret.is_new)


def assemble(
    listener: RankListener,
    rank_env: RankEnv,
    settings: LinkSettings,
    placement: Placement,
    *,
    key_is_new: bool = False,
) -> Group:
    if rank_env.size == 1:
        return Group(None, placement.backend, placement.device)
    topology, peers = _rendezvous(listener, rank_env, settings.startup_timeout, key_is_new)
    listener.close()
    mesh = Mesh(
        listener.me, peers, timeout_s=settings.timeout, stall_timeout_s=settings.stall_timeout
    )
    ring, even_links = order_ring(topology.speeds())
    team = Team(mesh, range(rank_env.size), ring, even_links=even_links, speeds=topology.speeds())
    with contextlib.ExitStack() as on_error:
        group = on_error.enter_context(Group(team, placement.backend, placement.device))
        choose_transport(group, rank_env, topology, ring, settings)
        on_error.pop_all()
    return group


def _open_listener(me: Identity, rank_env: RankEnv) -> RankListener:
    ports = (rank_env.ports if rank_env.rank == 0 else ()) or (0,)
    try:
        return RankListener(me, ports, loopback_only=rank_env.one_host)
    except OSError as error:
        raise InputError(
            f"rank {rank_env.rank} cannot listen on port {ports[-1]}: {error.strerror}. "
            "Set MASTER_PORT, on every rank, to one that is free."
        ) from error


def _rendezvous(
    listener: RankListener, rank_env: RankEnv, timeout_s: float, key_is_new: bool
) -> tuple[Topology, dict[int, Peer]]:
    mine = [] if rank_env.one_host else interfaces()
    store = None if rank_env.ports else _store(rank_env, timeout_s)
    topic = f"listener-{listener.me.job}"
    rendezvous, failure = Rendezvous(listener, timeout_s), None
    try:
        if rank_env.rank > 0:
            rendezvous.attend(
                lambda: _routes_to_leader(rank_env, mine, store and store.read(topic))
            )
        else:
            if store:
                store.publish(topic, [listener.port, [face.address for face in mine]])
            rendezvous.host(key_is_new=key_is_new)
        topology = probe_topology(listener, rendezvous, mine)
        return topology, connect(listener, topology.routes_from(rank_env.rank), timeout_s)
    except BaseException as error:
        failure = error
        raise
    finally:
        rendezvous.close(failure)


def _store(rank_env: RankEnv, timeout_s: float) -> KeyValueStore:
    if rank_env.spec:
        return rank_env.spec
    return importlib.import_module("mlxcluster.backends.torch.communicator").LauncherStore(
        timeout_s
    )


def _routes_to_leader(rank_env: RankEnv, mine: Sequence[Interface], published: Any) -> list[Route]:
    if not published:
        hosts = [way for host in rank_env.hosts for way in with_scopes(host, mine)]
        return [Route(host, port, rank_env.source) for host in hosts for port in rank_env.ports]
    port, addresses = published
    if rank_env.one_host:
        return [Route(LOOPBACK, port)]
    here, beside, routed, scoped = candidates(mine, addresses, port, same_name=True)
    return [*here, *(beside or routed or scoped), *(Route(host, port) for host in rank_env.hosts)]
