"""Telling a slow peer from a lost one.

A thread exchanges heartbeats on the control connections, whatever the main thread is doing.
A rank that computes for minutes keeps beating; one that is frozen or unplugged does not.
A rank that leaves says why, so that every survivor blames the rank that failed first.
A heartbeat may carry a note, which is how the dashboard hears from a rank that is busy.
"""

import contextlib
import json
import math
import selectors
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from mlxcluster.errors import PeerLost
from mlxcluster.transport import frames
from mlxcluster.transport.connect import Peer
from mlxcluster.transport.frames import FrameError, Kind
from mlxcluster.transport.link import READ, WRITE, Steps


@dataclass(frozen=True)
class Failure:
    rank: int
    message: str
    # A relayed message already says what its sender was doing.
    relayed: bool = False

    def error(self, during: str) -> PeerLost:
        return PeerLost(self.rank, self.message + ("" if self.relayed else f" during {during}"))


class Notes(Protocol):
    """Called on the heartbeats' thread, so both must be quick and never raise."""

    def write(self) -> bytes:
        """The note for all peers, at most MAX_CONTROL_BYTES. A peer that is behind misses it."""

    def read(self, rank: int, note: bytes) -> None: ...


class Liveness:
    def __init__(self, peers: Iterable[Peer], timeout_s: float) -> None:
        self.failure: Failure | None = None
        self.notes: Notes | None = None
        self._peers = list(peers)
        self._heard_at = {peer.rank: time.monotonic() for peer in self._peers}
        self._unsent: dict[Peer, Steps[None]] = {}
        self._timeout_s = timeout_s
        self._gone = {peer.rank: threading.Event() for peer in self._peers}
        self._stop, self._telling = threading.Event(), threading.Lock()
        self._thread = threading.Thread(target=self._watch, name="liveness", daemon=True)
        self._thread.start()

    def why_closed(self, peer: Peer) -> Failure:
        """After a data connection broke: the reason, which may still be on its way."""
        self._gone[peer.rank].wait(min(self._timeout_s, 2.0))
        return self.failure or Failure(peer.rank, f"{peer} left the job")

    def silent_s(self, rank: int) -> float:
        """Infinite once its connection has broken."""
        return time.monotonic() - self._heard_at.get(rank, time.monotonic())

    def fail(self, rank: int, message: str, relayed: bool = False) -> None:
        self.failure = self.failure or Failure(rank, message, relayed)

    def leave(self, failure: Failure | None) -> None:
        note = {"rank": failure.rank, "message": failure.message[:4000]} if failure else None
        with self._telling:
            self._beat()
            for peer in self._peers:
                with contextlib.suppress(OSError):
                    if peer in self._unsent:
                        peer.control.finish(self._unsent.pop(peer), WRITE, 0.1)
                    peer.control.send(json.dumps(note).encode() if note else b"", 0.1, Kind.GOODBYE)
                peer.control.stop_writing()
        # Peers answer by closing. Closing first could discard the goodbye with a reset.
        self._thread.join(0.5)
        self._stop.set()
        self._thread.join(5.0)

    def _watch(self) -> None:
        beat_s = min(self._timeout_s / 4, 1.0)
        heard = dict.fromkeys(self._peers, time.monotonic())
        next_beat = now = time.monotonic()
        with selectors.DefaultSelector() as selector:
            for peer in self._peers:
                selector.register(peer.control.sock, READ, (peer, self._listen(peer)))
            while heard and not self._stop.is_set():
                # Time that this process spent suspended, as after Ctrl-Z, does not count as a
                # peer's silence.
                away_s, now = time.monotonic() - now, time.monotonic()
                if away_s > 2 * beat_s:
                    heard = {peer: last + away_s for peer, last in heard.items()}
                if now >= next_beat:
                    with self._telling:
                        self._beat()
                    next_beat = now + beat_s
                for key, _ in selector.select(min(beat_s, 0.1)):
                    peer, listening = key.data
                    heard[peer] = self._heard_at[peer.rank] = time.monotonic()
                    if all(listening):  # It ended, rather than running out of bytes.
                        selector.unregister(peer.control.sock)
                        peer.control.stop_writing()
                        del heard[peer]
                        self._gone[peer.rank].set()
                for peer, last in heard.items():
                    if now - last > self._timeout_s:
                        self.fail(peer.rank, f"{peer} sent nothing for {self._timeout_s:g} s")

    def _listen(self, peer: Peer) -> Steps[None]:
        try:
            kind = Kind.HEARTBEAT
            while kind != Kind.GOODBYE:
                kind, payload = yield from peer.control.read(frames.MAX_CONTROL_BYTES)
                if kind == Kind.HEARTBEAT and payload and self.notes:
                    self.notes.read(peer.rank, bytes(payload))
            if payload:
                note = frames.parse_object(payload, rank=int, message=str)
                self.fail(note["rank"], note["message"], relayed=True)
        except FrameError as error:
            self.fail(peer.rank, f"{peer} {error}")
        except OSError:
            self._heard_at[peer.rank] = -math.inf
            self.fail(peer.rank, f"{peer} died or lost its connection")

    def _beat(self) -> None:
        """Never waits. A peer whose connection is full gets the rest of its last beat instead."""
        note = self.notes.write() if self.notes else b""
        for peer in self._peers:
            steps = self._unsent.pop(peer, None) or peer.control.write(note, Kind.HEARTBEAT)
            with contextlib.suppress(OSError):  # The reader detects a lost peer.
                if not all(steps):
                    self._unsent[peer] = steps
