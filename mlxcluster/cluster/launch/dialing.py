"""Connecting to a node that has several addresses."""

import socket
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed

from mlxcluster.errors import ClusterError
from mlxcluster.transport import tcp
from mlxcluster.transport.interfaces import interfaces, with_scopes
from mlxcluster.transport.routes import CONNECT_S


class Unreachable(ClusterError):
    pass


def first_to_answer(addresses: Sequence[str], port: int) -> socket.socket:
    pool = ThreadPoolExecutor()
    hosts = [host for address in addresses for host in with_scopes(address, interfaces())]
    calls = [pool.submit(tcp.call, host, port, CONNECT_S) for host in hosts]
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
