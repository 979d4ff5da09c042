"""Ranks as threads of one process, joined by real sockets on loopback."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from mlxcluster.arrays import capacity
from mlxcluster.cluster.launch.rank_env import RankEnv
from mlxcluster.cluster.placement import LinkSettings, Placement
from mlxcluster.cluster.rendezvous.join import assemble
from mlxcluster.collectives import Group
from mlxcluster.transport.handshake import Identity
from mlxcluster.transport.listener import RankListener

SECRET = b"the job's secret"


def open_listener(rank, size, encrypt=None, secret=SECRET):
    return RankListener(Identity(rank, size, secret, encrypt=encrypt), [0], loopback_only=True)


def open_group(listener, leader_port, backend="numpy", **settings):
    rank, size = listener.me.rank, listener.me.size
    rank_env = RankEnv(
        rank=rank, size=size, one_host=True, hosts=("127.0.0.1",), ports=(leader_port,)
    )
    settings = {"timeout": 20, "stall_timeout": 60, "startup_timeout": 30, **settings}
    with contextlib.closing(listener):
        if size == 1:
            return Group(None, backend, "cpu")
        return assemble(listener, rank_env, LinkSettings(**settings), Placement(backend, "cpu"))


def on_ranks(size, work, *, before=None, raises=False, encrypt=None, backends=None, **settings):
    """`work(group)` on every rank: the results, or with `raises` the errors, by rank."""
    listeners = [open_listener(rank, size, encrypt) for rank in range(size)]
    if before:
        before([("127.0.0.1", listener.port) for listener in listeners])

    def rank_main(rank):
        backend = backends[rank].removesuffix("-as-gpu") if backends else "numpy"
        with open_group(listeners[rank], listeners[0].port, backend, **settings) as group:
            return work(group)

    # Threads of one process differ in speed only by chance, so timing them for long tells nothing.
    with mock.patch.object(capacity, "BENCHMARK_S", 0.02), ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(rank_main, rank) for rank in range(size)]
        errors = [future.exception() for future in futures]
    if raises:
        return errors
    for error in sorted(filter(None, errors), key=lambda error: hasattr(error, "rank")):
        raise error  # The cause, rather than a rank that only lost its peer.
    return [future.result() for future in futures]
