"""The first node's wait for the others: it counts them in, and out again if they leave."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from mlxcluster.errors import ClusterError
from mlxcluster.transport.link import Link

log = logging.getLogger(__name__)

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
    def __init__(self, wanted: int) -> None:
        self.joiners: list[Joiner] = []
        self.is_full = wanted == 1
        self._wanted, self._lock = wanted, threading.Lock()

    @property
    def nodes(self) -> int:
        return 1 + sum(not joiner.gone for joiner in self.joiners)

    def fill(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while not self.is_full:
            if time.monotonic() > deadline:
                raise ClusterError(
                    f"Only {self.nodes} of {self._wanted} nodes came within {timeout_s:g} s "
                    "(--join-timeout). Where multicast does not reach, as over a VPN, join by "
                    "HOST:PORT."
                )
            time.sleep(0.02)

    def close(self, error: BaseException | None) -> None:
        reason = "it was interrupted" if isinstance(error, KeyboardInterrupt) else str(error or "")
        for joiner in self.joiners:
            joiner.tell({"ended": reason})
            joiner.gone = True

    def receive(self, joiner: Joiner) -> bool:
        """Returns when it has left, or False at once if there is no room."""
        if not self._count_in(joiner):
            return False
        try:
            self._follow(joiner)
        finally:
            self._count_out(joiner)
        return True

    def _count_in(self, joiner: Joiner) -> bool:
        with self._lock:
            if self.is_full:
                return False
            self.joiners.append(joiner)
            log.info(f"{joiner.host} has joined: {self.nodes} of {self._wanted} nodes.")
            self.is_full = self.nodes == self._wanted
        return True

    def _follow(self, joiner: Joiner) -> None:
        """The joiner speaks every few seconds, and is answered, so each notices a loss."""
        while message := joiner.link.receive_object(MAX_MESSAGE_BYTES, SILENCE_S):
            joiner.hear(message)
            joiner.tell({"nodes": self.nodes})

    def _count_out(self, joiner: Joiner) -> None:
        with self._lock:
            was_waiting, joiner.gone = not joiner.gone and not self.is_full, True
            if was_waiting and joiner in self.joiners:
                self.joiners.remove(joiner)
                log.info(f"{joiner.host} has left: {self.nodes} of {self._wanted} nodes.")
