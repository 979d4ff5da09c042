"""Starting a command's ranks, where its flags ask for that."""

import logging
import secrets
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from mlxcluster.cluster import ssh
from mlxcluster.cluster.hostfile import read_hostfile
from mlxcluster.cluster.nearby.parcels import Parcel
from mlxcluster.cluster.placement import PlacementSettings
from mlxcluster.cluster.seat import Seat
from mlxcluster.cluster.supervisor import Child, Family, Patience, private_folder, supervise
from mlxcluster.cluster.ticket import Ticket
from mlxcluster.errors import InputError
from mlxcluster.paths import expanded

log = logging.getLogger(__name__)


def launch(
    settings: PlacementSettings,
    seat: Seat,
    words: Sequence[str],
    pack: Callable[[], Parcel],
    patience: Patience | None = None,
) -> bool:
    """Run `mlxcluster WORDS` once per rank, to its end. False if this process is itself a rank.

    `pack` checks the command's inputs, and gives the files that a node which joins will need.
    """
    ways = {"--local": settings.local, "--hostfile": settings.hostfile, "-n": settings.nodes}
    asked = [flag for flag, given in ways.items() if given]
    if len(asked) > 1:
        raise InputError(f"{' and '.join(asked)} exclude each other. Pass one.")
    if seat.ticket or not asked:
        return False
    if seat.size > 1:
        if seat.rank == 0:
            log.warning(f"{asked[0]} is ignored, since this is one of {seat.size} ranks.")
        return False

    def start(ticket: Ticket) -> Child:
        return Child(ticket, start_rank(words, ticket))

    secret, patience = secrets.token_hex(32), patience or Patience()
    for_others = [settings.without_passwords(word) for word in words]
    with private_folder() as folder:
        if settings.hostfile:
            hosts = read_hostfile(expanded(settings.hostfile))
            ssh.launch(hosts, for_others, settings, secret, folder, patience)
            return True
        entries = settings.entries()
        for entry in entries:
            settings.slot(entry)  # A missing framework is named once, before anything starts.
        if settings.local:
            supervise(local_tickets(entries, secret, folder), start, patience)
        else:
            from mlxcluster.cluster.nearby import starter  # zeroconf is slow to import.

            starter.launch(settings, for_others, pack(), folder, start, patience)
    return True


def local_tickets(
    entries: Sequence[str], secret: str | None, folder: str, node: int = 0, nodes: int = 1
) -> list[Ticket]:
    here = len(entries)
    return [
        Ticket(
            rank=node * here + i,
            size=nodes * here,
            secret=secret,
            folder=folder,
            local_rank=i,
            local_size=here,
            entry=entry,
        )
        for i, entry in enumerate(entries)
    ]


def start_rank(
    words: Sequence[str],
    ticket: Ticket,
    variables: Mapping[str, str] | None = None,
    cwd: Path | None = None,
) -> Family:
    command = [sys.executable, "-m", "mlxcluster", *words]
    env = {**ticket.environment(), **(variables or {})}
    process = subprocess.Popen(command, env=env, cwd=cwd, stdin=subprocess.DEVNULL)
    return Family(process, process.pid)
