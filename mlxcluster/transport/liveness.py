"""Telling a slow peer from a lost one.

A thread exchanges heartbeats on the control connections, whatever the main thread is doing.
A rank that computes for minutes keeps beating; one that is frozen or unplugged does not.
A rank that leaves says why, so that every survivor blames the rank that failed first.
"""

import contextlib
import json
import selectors
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass

from mlxcluster.transport import frames
from mlxcluster.transport.connect import Peer
from mlxcluster.transport.frames import FrameError, Kind


@dataclass(frozen=True)
class Failure:
    rank: int
    message: str
    # A relayed message already says what its sender was doing.
    relayed: bool = False


class Liveness:
    def __init__(self, peers: Iterable[Peer], epoch: int, timeout_s: float) -> None:
        self.failure: Failure | None = None
        self._peers = list(peers)
        self._epoch = epoch
        self._timeout_s = timeout_s
        self._gone = {peer.rank: threading.Event() for peer in self._peers}
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="liveness", daemon=True)
        self._thread.start()

    def why_closed(self, peer: Peer) -> Failure:
        """After a data connection broke: the reason, which may still be on its way."""
        self._gone[peer.rank].wait(min(self._timeout_s, 2.0))
        return self.failure or Failure(peer.rank, f"{peer} left the job")

    def leave(self, failure: Failure | None) -> None:
        self._stop.set()
        self._thread.join(5.0)
        note = {"rank": failure.rank, "message": failure.message[:4000]} if failure else None
        self._tell_all(Kind.GOODBYE, json.dumps(note).encode() if note else b"")

    def _watch(self) -> None:
        beat_s = min(self._timeout_s / 4, 1.0)
        heard = dict.fromkeys(self._peers, time.monotonic())
        next_beat = now = time.monotonic()
        with selectors.DefaultSelector() as selector:
            for peer in self._peers:
                selector.register(
                    peer.control, selectors.EVENT_READ, (peer, frames.Decoder(self._epoch))
                )
            while heard and not self._stop.is_set():
                # Time that this process spent suspended, as after Ctrl-Z, is nobody's silence.
                away_s, now = time.monotonic() - now, time.monotonic()
                if away_s > 2 * beat_s:
                    heard = {peer: last + away_s for peer, last in heard.items()}
                if now >= next_beat:
                    self._tell_all(Kind.HEARTBEAT, b"")
                    next_beat = now + beat_s
                for key, _ in selector.select(min(beat_s, 0.1)):
                    peer, decoder = key.data
                    heard[peer] = time.monotonic()
                    if not self._read(peer, decoder):
                        selector.unregister(peer.control)
                        del heard[peer]
                        self._gone[peer.rank].set()
                for peer, last in heard.items():
                    if now - last > self._timeout_s:
                        self._fail(peer.rank, f"{peer} sent nothing for {self._timeout_s:g} s")

    def _read(self, peer: Peer, decoder: frames.Decoder) -> bool:
        """Whether the peer is still there."""
        try:
            if not (data := peer.control.recv(frames.MAX_CONTROL_BYTES)):
                raise ConnectionResetError
            for kind, payload in decoder.feed(data):
                if kind == Kind.GOODBYE:
                    if payload:
                        note = frames.parse_object(payload, rank=int, message=str)
                        self._fail(note["rank"], note["message"], relayed=True)
                    return False
        except BlockingIOError:
            pass
        except FrameError as error:
            self._fail(peer.rank, f"{peer} {error}")
            return False
        except OSError:
            self._fail(peer.rank, f"{peer} died or lost its connection")
            return False
        return True

    def _fail(self, rank: int, message: str, relayed: bool = False) -> None:
        self.failure = self.failure or Failure(rank, message, relayed)

    def _tell_all(self, kind: Kind, payload: bytes) -> None:
        for peer in self._peers:
            with contextlib.suppress(OSError):  # Reading is what notices a lost peer.
                peer.control.sendall(frames.encode(kind, self._epoch, payload))
