"""How the ranks that one launcher started meet, and report back to it.

The launcher gives each child a ticket in its environment: its rank, the job's secret, and a
private folder. There a rank leaves its port for the others and, if it fails, the reason.
"""

import json
import os
import socket
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from mlxcluster.cluster.placement import PlacementSettings
from mlxcluster.collectives import Group
from mlxcluster.transport.connect import Address, Membership, connect
from mlxcluster.transport.mesh import Mesh

VARIABLE = "MLXCLUSTER_TICKET"
LOOPBACK = "127.0.0.1"
# Ranks connect after importing their framework, which from a cold disk can take a minute.
STARTUP_S = 180.0


@dataclass(frozen=True)
class Ticket:
    rank: int
    size: int
    secret: str
    folder: str

    @staticmethod
    def take() -> "Ticket | None":
        """This process's ticket, if a launcher started it. Its own children do not inherit it."""
        text = os.environ.pop(VARIABLE, None)
        return Ticket(**json.loads(text)) if text else None

    def environment(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(asdict(self))}

    def launcher_lock(self) -> FileLock:
        """Held by the launcher for as long as it lives and wants the ranks to go on."""
        return FileLock(Path(self.folder, "launcher.lock"))

    def post(self, topic: str, value: Any) -> None:
        draft = Path(self.folder, f"draft-{self.rank}")
        draft.write_text(json.dumps(value), encoding="utf-8")
        draft.replace(Path(self.folder, f"{topic}-{self.rank}"))

    def read(self, topic: str, rank: int) -> Any:
        path = Path(self.folder, f"{topic}-{rank}")
        return json.loads(path.read_text(encoding="utf-8")) if path.exists() else None


def join(ticket: Ticket | None, settings: PlacementSettings) -> Group:
    """This process's group. A lone rank opens no port, and the others close theirs once met."""
    if ticket is None or ticket.size == 1:
        return Group()

    def address_of(rank: int) -> Address | None:
        port = ticket.read("port", rank)
        return (LOOPBACK, port) if port else None

    me = Membership(ticket.rank, ticket.size, ticket.secret.encode())
    with socket.create_server((LOOPBACK, 0), backlog=256) as listener:
        ticket.post("port", listener.getsockname()[1])
        peers = connect(me, listener, address_of, max(settings.timeout, STARTUP_S))
    return Group(
        Mesh(me, peers, timeout_s=settings.timeout, stall_timeout_s=settings.stall_timeout)
    )
