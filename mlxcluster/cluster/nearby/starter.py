"""The launcher behind `-n`: rank 0 runs here, and each other rank on a node that joined."""

import contextlib
import logging
import os
import secrets
import shlex
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mlxcluster import __version__
from mlxcluster.cluster.nearby import pairing, peers
from mlxcluster.cluster.nearby.discovery import Announcer, Cluster
from mlxcluster.cluster.nearby.lobby import Joiner, Lobby
from mlxcluster.cluster.nearby.parcels import Parcel
from mlxcluster.cluster.placement import PlacementSettings
from mlxcluster.cluster.supervisor import Child, Patience, supervise
from mlxcluster.cluster.ticket import Ticket
from mlxcluster.errors import ClusterError
from mlxcluster.transport.interfaces import interfaces
from mlxcluster.transport.routes import LOOPBACK

log = logging.getLogger(__name__)


def launch(
    settings: PlacementSettings,
    words: Sequence[str],
    parcel: Parcel,
    folder: str,
    start_here: Callable[[Ticket], Child],
    patience: Patience,
) -> None:
    size, host = settings.nodes or 1, socket.gethostname()
    name, given = (
        settings.name or host.split(".")[0],
        settings.code or os.environ.get("MLXCLUSTER_CODE"),
    )
    pairing.plain_code(code := given or pairing.new_code())
    job = {"version": __version__, "name": name, "wanted": size, "words": _without_code(words)}
    job |= {"variables": settings.variables(), "save_s": patience.save_s}
    peers.this_node()
    peers.known()  # A damaged file is named now, not when someone calls.
    parcel.snapshot(Path(folder))
    lobby, began = Lobby(size, code, job, parcel), time.time()
    announcer = Announcer(lambda: Cluster(name, host, lobby.nodes, size, began, lobby.port))

    def start(ticket: Ticket) -> Child:
        return (
            _Joined(ticket, lobby.joiners[ticket.rank - 1]) if ticket.rank else start_here(ticket)
        )

    failure = None
    try:
        _invite(name, size, "the one that you set" if given else code, lobby.port)
        lobby.fill(settings.join_timeout)
        parcel.check_code_is_unchanged()
        shared: Any = {"size": size, "secret": secrets.token_hex(32), "folder": folder}
        tickets = [Ticket(rank=r, local_rank=0, local_size=1, **shared) for r in range(size)]
        supervise(tickets, start, patience)
    except BaseException as error:
        failure = error
        raise
    finally:
        lobby.close(failure)
        announcer.close()


def _without_code(words: Sequence[str]) -> list[str]:
    cut = words.index("--") if "--" in words else len(words)
    pairs = zip(["", *words], words[:cut], strict=False)
    kept = [word for before, word in pairs if "--code" not in (before, word.partition("=")[0])]
    return [*kept, *words[cut:]]


def _invite(name: str, size: int, code: str, port: int) -> None:
    real = [x.address for x in interfaces() if x.kind != "virtual" and ":" not in x.address]
    addresses = " or ".join(f"{address}:{port}" for address in real or [LOOPBACK])
    log.info(
        f"The cluster {name} waits for {size - 1} more node{'s' * (size > 2)}. On each, run:\n"
        f"    mlxcluster join {'' if ':' in name else shlex.quote(name)}\n"
        f"Pairing code: {code}\n"
        f"Without multicast: mlxcluster join {addresses}"
    )


class _Joined(Child):
    def __init__(self, ticket: Ticket, joiner: Joiner) -> None:
        super().__init__(ticket, self, joiner.host)
        self._joiner, self._passed_on = joiner, set[str]()
        self._code: int | None = None
        self._farewell = "lost its connection"
        joiner.hear = self._hear
        joiner.tell({"ticket": asdict(ticket)})

    def poll(self) -> int | None:
        for topic in self.ticket.topics():
            if topic.startswith("door-") and topic not in self._passed_on:
                self._passed_on.add(topic)
                self._joiner.tell({"topic": topic, "value": self.ticket.read(topic)})
        return 1 if self._joiner.gone and self._code is None else self._code

    def ask_to_stop(self) -> None:
        self._joiner.tell({"order": "stop"})

    def kill(self) -> None:
        self._joiner.tell({"order": "kill"})

    def wait(self) -> None:
        """Its own launcher sees to that."""

    def silent_end(self) -> ClusterError:
        return ClusterError(f"{self} {self._farewell}.")

    def _hear(self, message: dict[str, Any]) -> None:
        if message.get("topic") in [f"{kind}-{self.ticket.rank}" for kind in ("report", "calling")]:
            with contextlib.suppress(OSError):
                self.ticket.post(message["topic"], message["value"])
        if "interrupted" in message:
            self._farewell = "was interrupted"
        if "exit" in message:
            self._code = message["exit"]
