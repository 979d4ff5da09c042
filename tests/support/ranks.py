"""Ranks as threads of one process, joined by real sockets on loopback."""

import socket
from concurrent.futures import ThreadPoolExecutor

from mlxcluster.collectives import Group
from mlxcluster.transport.connect import Membership, connect
from mlxcluster.transport.mesh import Mesh

SECRET = b"the job's secret"


def listen():
    return socket.create_server(("127.0.0.1", 0))


def open_group(rank, size, listener, address_of, timeout_s=20, stall_timeout_s=60):
    me = Membership(rank, size, SECRET)
    with listener:
        peers = connect(me, listener, address_of, 30)
    return Group(Mesh(me, peers, timeout_s=timeout_s, stall_timeout_s=stall_timeout_s))


def on_ranks(size, work, *, before=None, raises=False, **timeouts):
    """`work(group)` on every rank: the results, or with `raises` the errors, by rank."""
    listeners = [listen() for _ in range(size)]
    addresses = [listener.getsockname() for listener in listeners]
    if before:
        before(addresses)

    def rank_main(rank):
        with open_group(rank, size, listeners[rank], addresses.__getitem__, **timeouts) as group:
            return work(group)

    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(rank_main, rank) for rank in range(size)]
        return [future.exception() if raises else future.result() for future in futures]
