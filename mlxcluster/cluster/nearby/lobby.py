"""The first node's side of `-n`: it pairs joiners, sends them the job, and counts them in."""

import contextlib
import logging
import socket
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from mlxcluster.cluster.nearby import pairing, shipping
from mlxcluster.cluster.nearby.discovery import printable
from mlxcluster.cluster.nearby.parcels import Parcel
from mlxcluster.errors import ClusterError
from mlxcluster.transport.door import Listener
from mlxcluster.transport.frames import FrameError
from mlxcluster.transport.handshake import WrongSecret
from mlxcluster.transport.link import Link

log = logging.getLogger(__name__)

# Fixed where they are free, so that a firewall rule or a saved `join HOST:PORT` keeps working.
PORTS = (47470, 47471, 47472, 47473, 0)
MAX_MESSAGE_BYTES = 1 << 24
SILENCE_S = 30.0


class Joiner:
    """A node that holds the job's files. What it says from then on goes to `hear`."""

    def __init__(self, link: Link, host: str) -> None:
        self.link, self.host = link, host
        self.hear: Callable[[dict[str, Any]], None] = lambda _: None
        self.gone = False
        self._telling = threading.Lock()

    def tell(self, message: Mapping[str, Any]) -> None:
        with self._telling, contextlib.suppress(OSError):  # Reading is what notices a loss.
            self.link.send_object(message, 5.0)


class Lobby:
    def __init__(self, wanted: int, code: str, job: Mapping[str, Any], parcel: Parcel) -> None:
        self.joiners: list[Joiner] = []
        self._wanted, self._code, self._parcel = wanted, code, parcel
        self._job = {**job, **parcel.listing()}
        self._guesses = pairing.Guesses()
        self._lock = threading.Lock()
        self._is_full = False
        self._listener = Listener(PORTS, self._greet, loopback_only=False)
        self.port = self._listener.port

    @property
    def nodes(self) -> int:
        return 1 + sum(not joiner.gone for joiner in self.joiners)

    def fill(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while not self._is_full:
            if time.monotonic() > deadline:
                raise ClusterError(
                    f"Only {self.nodes} of {self._wanted} nodes came within {timeout_s:g} s "
                    "(--join-timeout). Where multicast does not reach, as over a VPN, join by "
                    "HOST:PORT."
                )
            time.sleep(0.02)

    def close(self, error: BaseException | None) -> None:
        self._listener.close()
        reason = "it was interrupted" if isinstance(error, KeyboardInterrupt) else str(error or "")
        for joiner in self.joiners:
            joiner.tell({"ended": reason})
            joiner.gone = True

    def _greet(self, sock: socket.socket, address: str, trusted: Callable[[], None]) -> None:
        with contextlib.closing(sock):
            try:
                link, host = pairing.receive_joiner(sock, address, self._code, self._guesses)
            except WrongSecret:
                log.warning(f"{address} gave a wrong code.")
                return
            except (OSError, FrameError, ClusterError) as error:
                log.debug(f"Turned {address} away: {error}")
                return
            trusted()
            joiner = Joiner(link, printable(host))
            try:
                if self._equip(joiner) and self._count_in(joiner):
                    self._follow(joiner)
            except (OSError, FrameError):
                pass
            finally:
                self._count_out(joiner)

    def _equip(self, joiner: Joiner) -> bool:
        joiner.link.send_object(self._refusal() if self._is_full else self._job, shipping.TIMEOUT_S)
        while "want" in (
            message := joiner.link.receive_object(MAX_MESSAGE_BYTES, shipping.TIMEOUT_S)
        ):
            if (file := self._parcel.files.get(str(message["want"]))) is None:
                raise FrameError("asked for a file that is not the job's")
            shipping.send_file(joiner.link, file)
        if problem := message.get("problem"):
            log.warning(f"{joiner.host} cannot take part: {problem}")
        return not problem

    def _count_in(self, joiner: Joiner) -> bool:
        with self._lock:
            if self._is_full:
                joiner.tell(self._refusal())
                return False
            self.joiners.append(joiner)
            log.info(f"{joiner.host} has joined: {self.nodes} of {self._wanted} nodes.")
            self._is_full = self.nodes == self._wanted
        return True

    def _follow(self, joiner: Joiner) -> None:
        """The joiner speaks every few seconds, and is answered, so each notices a loss."""
        while message := joiner.link.receive_object(MAX_MESSAGE_BYTES, SILENCE_S):
            joiner.hear(message)
            joiner.tell({"nodes": self.nodes})

    def _count_out(self, joiner: Joiner) -> None:
        with self._lock:
            was_waiting, joiner.gone = not joiner.gone and not self._is_full, True
            if was_waiting and joiner in self.joiners:
                self.joiners.remove(joiner)
                log.info(f"{joiner.host} has left: {self.nodes} of {self._wanted} nodes.")

    def _refusal(self) -> dict[str, str]:
        return {"ended": f"it already has its {self._wanted} nodes"}
