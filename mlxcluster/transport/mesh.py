"""Moving payloads between connected ranks, several at once, without ever blocking for good."""

import selectors
import socket
import time
from collections.abc import Mapping

from mlxcluster.errors import PeerLost
from mlxcluster.transport import frames
from mlxcluster.transport.connect import Membership, Peer
from mlxcluster.transport.frames import FrameError, Kind
from mlxcluster.transport.liveness import Failure, Liveness

MAX_MESSAGE_BYTES = 1 << 28
POLL_S = 0.05


class _Outgoing:
    def __init__(self, payload: memoryview, epoch: int) -> None:
        self._parts = [memoryview(frames.header(Kind.DATA, epoch, len(payload))), payload]

    def advance(self, sock: socket.socket) -> bool:
        """Send what the socket takes now, and say whether that was all."""
        while self._parts:
            if unsent := self._parts[0][sock.send(self._parts[0]) :]:
                self._parts[0] = unsent
                return False
            self._parts.pop(0)
        return True


class _Incoming:
    def __init__(self, into: memoryview | None, epoch: int) -> None:
        self.payload = into
        self._epoch = epoch
        self._header: bytearray | None = bytearray(frames.HEADER_BYTES)
        self._unfilled = memoryview(self._header)

    def advance(self, sock: socket.socket) -> bool:
        """Read what has arrived, and say whether that was all."""
        while self._unfilled:
            if not (count := sock.recv_into(self._unfilled)):
                raise ConnectionResetError
            self._unfilled = self._unfilled[count:]
            if not self._unfilled and self._header is not None:
                self._unfilled = self.payload = self._payload_for(self._header)
                self._header = None
        return True

    def _payload_for(self, header: bytearray) -> memoryview:
        limit = MAX_MESSAGE_BYTES if self.payload is None else len(self.payload)
        kind, size = frames.parse_header(header, self._epoch, limit)
        if kind != Kind.DATA or (self.payload is not None and size != limit):
            raise FrameError(f"sent {size} bytes of {kind.name} where {limit} of DATA were due")
        return memoryview(bytearray(size)) if self.payload is None else self.payload


class Mesh:
    """One rank's connections. A peer is lost after `timeout_s` without a heartbeat, or after
    `stall_timeout_s` in which it was alive but moved nothing that this rank waited for."""

    def __init__(
        self, me: Membership, peers: dict[int, Peer], *, timeout_s: float, stall_timeout_s: float
    ) -> None:
        self.me = me
        self.peers = peers
        self.bytes_sent = 0
        self._stall_timeout_s = stall_timeout_s
        self._liveness = Liveness(peers.values(), me.epoch, timeout_s)

    def exchange(
        self, send: Mapping[int, memoryview], receive: Mapping[int, memoryview | None], during: str
    ) -> dict[int, memoryview]:
        """Send and receive by rank, all at once, so that full socket buffers cannot deadlock.

        A payload fills the buffer given for it, or a new one where its size is not known.
        """
        incoming = {rank: _Incoming(into, self.me.epoch) for rank, into in receive.items()}
        pending: dict[tuple[int, int], _Outgoing | _Incoming] = {
            (rank, selectors.EVENT_WRITE): _Outgoing(payload, self.me.epoch)
            for rank, payload in send.items()
        }
        pending.update({(rank, selectors.EVENT_READ): part for rank, part in incoming.items()})
        while True:
            for (rank, event), part in list(pending.items()):
                if self._advance(self.peers[rank], part, during):
                    del pending[rank, event]
            if not pending:
                break
            self._wait(list(pending), during)
        self.bytes_sent += sum(frames.HEADER_BYTES + len(payload) for payload in send.values())
        return {rank: part.payload for rank, part in incoming.items() if part.payload is not None}

    def close(self, failure: Failure | None = None) -> None:
        self._liveness.leave(failure)
        for peer in self.peers.values():
            peer.control.close()
            peer.data.close()

    def _advance(self, peer: Peer, part: _Outgoing | _Incoming, during: str) -> bool:
        try:
            return part.advance(peer.data)
        except BlockingIOError:
            return False
        except FrameError as error:
            raise _lost(Failure(peer.rank, f"{peer} {error}"), during) from error
        except OSError as error:
            raise _lost(self._liveness.why_closed(peer), during) from error

    def _wait(self, wanted: list[tuple[int, int]], during: str) -> None:
        events: dict[int, int] = {}
        for rank, event in wanted:
            events[rank] = events.get(rank, 0) | event
        deadline = time.monotonic() + self._stall_timeout_s
        with selectors.DefaultSelector() as selector:
            for rank, mask in events.items():
                selector.register(self.peers[rank].data, mask)
            while not selector.select(POLL_S):
                if self._liveness.failure:
                    raise _lost(self._liveness.failure, during)
                if time.monotonic() > deadline:
                    peer, limit = self.peers[min(events)], f"{self._stall_timeout_s:g} s"
                    stall = f"{peer} is alive but made no progress for {limit} (--stall-timeout)"
                    raise _lost(Failure(peer.rank, stall), during)


def _lost(failure: Failure, during: str) -> PeerLost:
    return PeerLost(
        failure.rank, failure.message + ("" if failure.relayed else f" during {during}")
    )
