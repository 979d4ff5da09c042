"""Moving payloads between connected ranks, several at once, without ever blocking for good."""

import os
import socket
import time
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from mlxcluster.errors import PeerLost
from mlxcluster.transport.connect import Peer
from mlxcluster.transport.frames import FrameError
from mlxcluster.transport.handshake import Identity
from mlxcluster.transport.link import READ, WRITE, Bytes, Link, Steps, wait_for
from mlxcluster.transport.liveness import Failure, Liveness

POLL_S = 0.05
MAX_SWAP_BYTES = 1 << 28
QUICK_BYTES = 1 << 14
# Waking from a sleep costs more than a small collective does, so a rank first tries again.
SPIN_S = 300e-6
_let_others_run = getattr(os, "sched_yield", lambda: None)


class Transfer(NamedTuple):
    """One read or write that is under way."""

    peer: Peer
    link: Link
    event: int
    steps: Steps[Any]


class Mesh:
    """One rank's connections. A peer is lost after `timeout_s` without a heartbeat, or after
    `stall_timeout_s` in which it was alive but moved nothing that this rank waited for."""

    def __init__(
        self, me: Identity, peers: dict[int, Peer], *, timeout_s: float, stall_timeout_s: float
    ) -> None:
        self.me = me
        self.peers = peers
        self.timeout_s = timeout_s
        self.stall_timeout_s = stall_timeout_s
        self.liveness = Liveness(peers.values(), timeout_s)

    @property
    def bytes_sent(self) -> int:
        return sum(peer.data.bytes_sent + peer.messages.bytes_sent for peer in self.peers.values())

    def exchange(self, transfers: list[Transfer], during: str, *, spin: bool = True) -> list[Any]:
        """Advance all the transfers in turn, so that full socket buffers cannot deadlock."""
        results: list[Any] = [None] * len(transfers)
        pending, idle_since = dict(enumerate(transfers)), 0.0
        while pending:
            moved = False
            for i, transfer in list(pending.items()):
                try:
                    moved |= next(transfer.steps)
                except StopIteration as end:
                    results[i], moved = end.value, True
                    del pending[i]
                except (FrameError, OSError) as error:
                    raise self.blame(transfer.peer, error).error(during) from None
            if moved:
                idle_since = 0.0
            elif not idle_since:
                idle_since = time.perf_counter()
            elif spin and time.perf_counter() - idle_since < SPIN_S:
                _let_others_run()
            else:
                self._wait(pending.values(), during)
        return results

    def swap(
        self, peers: Collection[Peer], payload: Bytes, during: str, *, spin: bool
    ) -> list[memoryview]:
        """Send each peer the payload, and return theirs.

        Every collective opens with this, so it first tries without blocking, and only the rest pays
        for `exchange`.
        """
        unsent, payloads = [], []
        try:
            for peer in peers:
                if rest := peer.data.write_now(payload):
                    unsent.append(Transfer(peer, peer.data, WRITE, rest))
            give_up_at = time.perf_counter() + SPIN_S * spin
            for peer in () if unsent or len(payload) > QUICK_BYTES else peers:
                if peer.data.encrypted:
                    break
                while (theirs := peer.data.read_now()) is None and time.perf_counter() < give_up_at:
                    _let_others_run()
                if theirs is None:
                    break
                payloads.append(theirs)
        except (FrameError, OSError) as error:
            raise self.blame(peer, error).error(during) from None
        if len(payloads) == len(peers):
            return payloads
        late = list(peers)[len(payloads) :]
        reads = [Transfer(peer, peer.data, READ, peer.data.read(MAX_SWAP_BYTES)) for peer in late]
        frames = self.exchange(reads + unsent, during, spin=spin)
        return payloads + [theirs for _, theirs in frames[: len(reads)]]

    def check(self, waiting_for: Peer, since: float, during: str) -> None:
        """Raise if any rank has failed, or this one has made no progress for too long."""
        if self.liveness.failure:
            raise self.liveness.failure.error(during)
        if time.monotonic() - since > self.stall_timeout_s:
            limit = f"{self.stall_timeout_s:g} s (--stall-timeout)"
            stall = f"{waiting_for} is alive but made no progress for {limit} during {during}"
            raise PeerLost(waiting_for.rank, stall)

    def blame(self, peer: Peer, error: Exception) -> Failure:
        """The failure behind an error on one of this peer's links."""
        if isinstance(error, OSError):
            return self.liveness.why_closed(peer)
        return Failure(peer.rank, f"{peer} {error}")

    def close(self, failure: Failure | None = None) -> None:
        self.liveness.leave(failure)
        for peer in self.peers.values():
            for link in (peer.control, peer.data, peer.messages):
                link.close()

    def _wait(self, transfers: Iterable[Transfer], during: str) -> None:
        events: dict[socket.socket, int] = {}
        for transfer in transfers:
            sock, event = transfer.link.blocked_on(transfer.event)
            events[sock] = events.get(sock, 0) | event
        since = time.monotonic()
        try:
            while not wait_for(events, POLL_S):
                self.check(transfer.peer, since, during)
        except ConnectionResetError:
            pass  # Another thread closed the mesh, which the transfer's next step reports.
