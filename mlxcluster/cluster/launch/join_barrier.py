"""The launcher's wait for `-n` nodes. A node that leaves before the start is not counted."""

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


class AgentLink:
    """The connection between the launcher and a node agent. Its messages go to `on_message`."""

    def __init__(self, link: Link, host: str) -> None:
        self.link, self.host = link, host
        self.on_message: Callable[[dict[str, Any]], None] = lambda _: None
        self.gone = False
        self._sending = threading.Lock()

    def send(self, message: Mapping[str, Any]) -> None:
        with self._sending, contextlib.suppress(OSError):  # The reader detects a lost connection.
            self.link.send_object(message, 5.0)


class JoinBarrier:
    def __init__(self, wanted: int) -> None:
        self.agents: list[AgentLink] = []
        self.is_full = wanted == 1
        self._wanted, self._lock = wanted, threading.Lock()

    @property
    def nodes(self) -> int:
        return 1 + sum(not agent.gone for agent in self.agents)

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
        for agent in self.agents:
            agent.send({"ended": reason})
            agent.gone = True

    def receive(self, agent: AgentLink) -> bool:
        """Count an agent in, and serve it until it leaves. False at once if the job is full."""
        if not self._add(agent):
            return False
        try:
            self._follow(agent)
        finally:
            self._remove(agent)
        return True

    def _add(self, agent: AgentLink) -> bool:
        with self._lock:
            if self.is_full:
                return False
            self.agents.append(agent)
            log.info(f"{agent.host} has joined: {self.nodes} of {self._wanted} nodes.")
            self.is_full = self.nodes == self._wanted
        return True

    def _follow(self, agent: AgentLink) -> None:
        """The agent sends a heartbeat every few seconds and is answered, so both detect a loss."""
        while message := agent.link.receive_object(MAX_MESSAGE_BYTES, SILENCE_S):
            agent.on_message(message)
            agent.send({"nodes": self.nodes})

    def _remove(self, agent: AgentLink) -> None:
        with self._lock:
            was_waiting, agent.gone = not agent.gone and not self.is_full, True
            if was_waiting and agent in self.agents:
                self.agents.remove(agent)
                log.info(f"{agent.host} has left: {self.nodes} of {self._wanted} nodes.")
