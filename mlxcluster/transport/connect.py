"""Opening the connections that each pair of ranks keeps."""

import time
from collections.abc import Mapping
from dataclasses import dataclass

from mlxcluster import cancel
from mlxcluster.errors import PeerLost
from mlxcluster.transport.frames import FrameError
from mlxcluster.transport.handshake import Caller, plain_address
from mlxcluster.transport.link import Link
from mlxcluster.transport.listener import RankListener
from mlxcluster.transport.routes import Route, dial
from mlxcluster.transport.shared_memory import share
from mlxcluster.transport.tcp import far_address, stop_pacing_if_near

CHANNELS = ("control", "data", "messages", "returns")
# Each pair's rings take 2 MiB, so larger jobs stay with sockets.
MOST_RANKS_SHARING = 16


@dataclass(frozen=True)
class Peer:
    """Three links to one rank, so that a heartbeat or a message never queues behind a tensor."""

    rank: int
    host: str
    control: Link
    data: Link
    messages: Link
    address: str

    def __str__(self) -> str:
        return f"rank {self.rank} ({self.host})"


def connect(
    listener: RankListener, routes: Mapping[int, Route], timeout_s: float
) -> dict[int, Peer]:
    """Dial the ranks that have a route, and wait for the others to call."""
    me, deadline = listener.me, time.monotonic() + timeout_s
    others = [rank for rank in range(me.size) if rank != me.rank]
    callers: dict[tuple[int, str], Caller] = {}
    try:
        for rank, route in routes.items():
            for channel in CHANNELS:
                try:
                    callers[rank, channel] = dial(me, rank, channel, route)
                except (OSError, FrameError) as error:
                    message = f"rank {rank} ({route.host}) went away while connecting: {error}"
                    raise PeerLost(rank, message) from error
        for channel in CHANNELS:
            while missing := [rank for rank in others if (rank, channel) not in callers]:
                cancel.check()
                if time.monotonic() > deadline:
                    late = missing[0]
                    raise PeerLost(late, f"rank {late} did not connect within {timeout_s:g} s")
                if (caller := listener.admit(channel, 0.1)) and caller.rank in missing:
                    callers[caller.rank, channel] = caller
                elif caller:
                    caller.link.close()
        return {
            rank: _peer([callers[rank, channel] for channel in CHANNELS], me.size, timeout_s)
            for rank in others
        }
    except BaseException:
        for caller in callers.values():
            caller.link.close()
        raise


def _peer(callers: list[Caller], size: int, timeout_s: float) -> Peer:
    rank, host = callers[0].rank, callers[0].host
    control, data, messages, returns = (caller.link for caller in callers)
    for link in (data, messages):
        stop_pacing_if_near(link.sock)
    try:
        address = far_address(data.sock)
        is_here = plain_address(address).is_loopback
        willing = is_here and not data.encrypted and size <= MOST_RANKS_SHARING
        data = share(data, returns, control, timeout_s, willing=willing)
    except (OSError, FrameError) as error:
        raise PeerLost(rank, f"rank {rank} ({host}) went away while connecting: {error}") from error
    return Peer(rank, host, control, data, messages, address)
