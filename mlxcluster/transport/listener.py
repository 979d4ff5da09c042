"""Listening sockets. A rank's is open only during the rendezvous, and admits only its job."""

import contextlib
import logging
import queue
import socket
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence

from mlxcluster.transport.frames import FrameError
from mlxcluster.transport.handshake import Caller, Identity, WrongSecret, handshake, plain_address
from mlxcluster.transport.link import READ, wait_for
from mlxcluster.transport.routes import LOOPBACK, answer_probe
from mlxcluster.transport.tcp import open_to_airdrop

log = logging.getLogger(__name__)

STRANGER_TIMEOUT_S = 10.0
# Past this many unfinished handshakes, a new one pushes out the oldest.
MAX_STRANGERS = 128

Greet = Callable[[socket.socket, str, Callable[[], None]], None]


class Listener:
    """Calls `greet(sock, address, trusted)` for each connection.

    Each gets a thread, so a silent caller blocks nobody. Until `trusted()` is called, a connection
    may be dropped to make room.
    """

    def __init__(self, ports: Sequence[int], greet: Greet, *, loopback_only: bool) -> None:
        """Listen on the first of `ports` that is free, where 0 is any. Raises OSError."""
        self._sock = _listen(ports, loopback_only)
        self.port: int = self._sock.getsockname()[1]
        self._greet = greet
        self._strangers: dict[socket.socket, None] = {}
        self._lock = threading.Lock()
        self._closed = False
        threading.Thread(target=self._accept, name="listener", daemon=True).start()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for sock in (self._sock, *self._strangers):
                _hang_up(sock)
            self._sock.close()

    def _accept(self) -> None:
        while not self._closed:
            with contextlib.suppress(OSError):
                if wait_for({self._sock: READ}, 0.05):
                    sock, (host, *_) = self._sock.accept()
                    with self._lock:
                        if len(self._strangers) >= MAX_STRANGERS:
                            _hang_up(oldest := next(iter(self._strangers)))
                            del self._strangers[oldest]
                        self._strangers[sock] = None
                    threading.Thread(target=self._serve, args=(sock, host), daemon=True).start()

    def _serve(self, sock: socket.socket, host: str) -> None:
        def forget() -> None:
            with self._lock:
                self._strangers.pop(sock, None)

        try:
            self._greet(sock, str(plain_address(host)), forget)
        finally:
            forget()


class RankListener:
    def __init__(self, me: Identity, ports: Sequence[int], *, loopback_only: bool) -> None:
        self.me = me
        # The address of someone who came for this job with the wrong secret.
        self.refused: str | None = None
        self._admitted: dict[str, queue.SimpleQueue[Caller]] = defaultdict(queue.SimpleQueue)
        self._lock = threading.Lock()
        self._closed = False
        self._listener = Listener(ports, self._greet, loopback_only=loopback_only)
        self.port = self._listener.port

    def admit(self, channel: str, timeout_s: float) -> Caller | None:
        with self._lock:
            waiting = self._admitted[channel]
        try:
            return waiting.get(timeout=timeout_s)
        except queue.Empty:
            return None

    def close(self) -> None:
        self._listener.close()
        with self._lock:
            self._closed = True
            for waiting in self._admitted.values():
                while not waiting.empty():
                    waiting.get().link.close()

    def _greet(self, sock: socket.socket, address: str, trusted: Callable[[], None]) -> None:
        try:
            caller = handshake(sock, self.me, "", STRANGER_TIMEOUT_S)
        except (FrameError, OSError) as error:
            log.debug(f"Turned {address} away: {error}")
            if isinstance(error, WrongSecret):
                self.refused = address
            return
        trusted()
        with self._lock:
            if caller.channel != "probe" and not self._closed:
                self._admitted[caller.channel].put(caller)
                return
        answer_probe(caller.link)


def _listen(ports: Sequence[int], loopback_only: bool) -> socket.socket:
    def on(port: int) -> socket.socket:
        if not loopback_only and socket.has_dualstack_ipv6():
            return socket.create_server(
                ("", port), family=socket.AF_INET6, backlog=512, dualstack_ipv6=True
            )
        return socket.create_server((LOOPBACK if loopback_only else "", port), backlog=512)

    for port in ports[:-1]:
        with contextlib.suppress(OSError):
            listener = on(port)
            break
    else:
        listener = on(ports[-1])
    listener.setblocking(False)
    open_to_airdrop(listener)
    return listener


def _hang_up(sock: socket.socket) -> None:
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
