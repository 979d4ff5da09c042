"""Opening a control and a data connection to every other rank."""

import logging
import queue
import selectors
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from mlxcluster.errors import PeerLost
from mlxcluster.transport.frames import FrameError
from mlxcluster.transport.handshake import Hello, handshake

log = logging.getLogger(__name__)

CHANNELS = ("control", "data")
STRANGER_TIMEOUT_S = 10.0

Address = tuple[str, int]
Link = tuple[Hello, socket.socket]


@dataclass(frozen=True)
class Peer:
    rank: int
    host: str
    control: socket.socket
    data: socket.socket

    def __str__(self) -> str:
        return f"rank {self.rank} ({self.host})"


@dataclass(frozen=True)
class Membership:
    """One rank's place in a job."""

    rank: int
    size: int
    secret: bytes
    epoch: int = 0


def connect(
    me: Membership,
    listener: socket.socket,
    address_of: Callable[[int], Address | None],
    timeout_s: float,
) -> dict[int, Peer]:
    """Dial the lower ranks and accept the higher ones. `address_of` is None until a rank is up."""
    deadline = time.monotonic() + timeout_s
    due = {(rank, channel) for rank in range(me.size) if rank != me.rank for channel in CHANNELS}
    links: dict[tuple[int, str], Link] = {}
    admitted: queue.SimpleQueue[Link] = queue.SimpleQueue()
    with selectors.DefaultSelector() as selector:
        selector.register(listener, selectors.EVENT_READ)
        while missing := sorted(due - links.keys()):
            rank, channel = missing[0]
            if time.monotonic() > deadline:
                for _, sock in links.values():
                    sock.close()
                raise PeerLost(rank, f"rank {rank} did not connect within {timeout_s:g} s")
            if rank < me.rank and (address := address_of(rank)):
                links[rank, channel] = _dial(me, rank, channel, address, timeout_s)
            elif rank < me.rank:
                time.sleep(0.01)
            elif selector.select(0.01):
                # A thread each, so that a stranger who says nothing holds nobody up.
                arguments = (me, listener.accept()[0], admitted)
                threading.Thread(target=_admit, args=arguments, daemon=True).start()
            while not admitted.empty():
                hello, sock = admitted.get()
                if (hello.rank, hello.channel) in due - links.keys():
                    links[hello.rank, hello.channel] = hello, sock
                else:
                    sock.close()
    for _, sock in links.values():
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setblocking(False)
    return {
        rank: Peer(rank, hello.host, sock, links[rank, "data"][1])
        for (rank, channel), (hello, sock) in sorted(links.items())
        if channel == "control"
    }


def _greet(me: Membership, sock: socket.socket, channel: str, timeout_s: float) -> Hello:
    """Only the side that dials names the channel."""
    hello = Hello(me.rank, socket.gethostname(), channel)
    try:
        return handshake(
            sock, hello, me.secret, dialled=bool(channel), epoch=me.epoch, timeout_s=timeout_s
        )
    except BaseException:
        sock.close()
        raise


def _dial(me: Membership, rank: int, channel: str, address: Address, timeout_s: float) -> Link:
    who = f"rank {rank} ({address[0]}:{address[1]})"
    try:
        sock = socket.create_connection(address, timeout_s)
        hello = _greet(me, sock, channel, timeout_s)
    except FrameError as error:
        raise PeerLost(rank, f"{who} {error}") from error
    except OSError as error:
        raise PeerLost(rank, f"{who} cannot be reached: {error}") from error
    if hello.rank != rank:
        sock.close()
        raise PeerLost(rank, f"{who} answered as rank {hello.rank}")
    return hello, sock


def _admit(me: Membership, sock: socket.socket, admitted: "queue.SimpleQueue[Link]") -> None:
    try:
        admitted.put((_greet(me, sock, "", STRANGER_TIMEOUT_S), sock))
    except (FrameError, OSError) as error:
        log.debug("Turned a connection away: %s", error)
