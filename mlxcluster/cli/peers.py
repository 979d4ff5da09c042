"""`mlxcluster peers`: the machines that this one has paired with."""

import time
from dataclasses import dataclass

from mlxcluster.cluster import peers
from mlxcluster.command import Command, Session
from mlxcluster.errors import InputError
from mlxcluster.settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class PeersSettings(Settings):
    """Peers."""

    forget: tuple[str, ...] = setting(
        (), "A peer's host or id, or `all`. It then needs a code again.", metavar="PEER"
    )


def run(settings: PeersSettings, session: Session) -> None:
    for name in settings.forget:
        nodes = {p.node for p in peers.known() if name.lower() in ("all", p.node, p.host.lower())}
        if name.lower() != "all" and len(nodes) != 1:
            problem = "Several peers are" if nodes else "No peer is"
            raise InputError(f"{problem} named {name}. `mlxcluster peers` lists their ids.")
        if nodes:
            peers.forget(nodes)
    rows = [
        [peer.host, peer.node, time.strftime("%Y-%m-%d %H:%M", time.localtime(peer.paired_at))]
        for peer in {peer.node: peer for peer in peers.known()}.values()
    ]
    if rows:
        session.display.table(["Host", "Id", "Paired"], rows)
    else:
        session.display.summary({"Peers": "None."})


COMMAND = Command(
    "List the machines that this one is paired with, or forget some.", PeersSettings, run
)
