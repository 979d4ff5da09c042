"""The launcher behind `-n`: rank 0 runs here, and each other rank on a node that joined."""

import contextlib
import logging
import os
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mlxcluster import __version__
from mlxcluster.cluster import live
from mlxcluster.cluster.nearby import job_folder, peers
from mlxcluster.cluster.nearby.censor import censor_files, without_keys
from mlxcluster.cluster.nearby.desk import Desk
from mlxcluster.cluster.nearby.lobby import Joiner, Lobby
from mlxcluster.cluster.nearby.parcels import Parcel
from mlxcluster.cluster.placement import PlacementSettings
from mlxcluster.cluster.supervisor import Child, Patience, supervise
from mlxcluster.cluster.survival.contacts import Contacts
from mlxcluster.cluster.ticket import Ticket, run_id
from mlxcluster.errors import ClusterError

log = logging.getLogger(__name__)


def launch(
    settings: PlacementSettings,
    words: Sequence[str],
    parcel: Parcel,
    folder: str,
    start_here: Callable[[Ticket], Child],
    patience: Patience,
) -> None:
    size, name, secret = settings.nodes or 1, settings.cluster_name, secrets.token_hex(32)
    peers.this_node()
    peers.known()  # A damaged file is named now, not when someone calls.
    for line in parcel.left_out():
        log.info(line)
    parcel.snapshot(Path(folder))
    censor_files(parcel, Path(folder))
    job = {"version": __version__, "name": name, "wanted": size, "words": without_keys(words)}
    job |= {"run": run_id(secret), "started_at": int(time.time()), **parcel.listing()}
    job |= {"variables": settings.variables(), "save_s": patience.save_s}
    lobby = Lobby(size)

    def start(ticket: Ticket) -> Child:
        return (
            _Joined(ticket, lobby.joiners[ticket.rank - 1]) if ticket.rank else start_here(ticket)
        )

    with job_folder.holding(run_id(secret)) as ours:
        shared: Any = {"size": size, "secret": secret, "folder": folder, "name": name}
        shared |= {"job_folder": str(ours.path), "lead": settings.lead}
        tickets = [Ticket(rank=r, local_rank=0, local_size=1, **shared) for r in range(size)]
        code = settings.code or os.environ.get("MLXCLUSTER_CODE")
        desk, failure = Desk(job, parcel.files, tickets[0], code, lobby), None
        try:
            more = f"waits for {size - 1} more node{'s' * (size > 2)}" if size > 1 else "is open"
            desk.invite(f"The cluster {name} {more}. On each other machine, run:")
            if not lobby.is_full:
                with live.waiting(name, f"waiting for {size} nodes"):
                    lobby.fill(settings.join_timeout)
            parcel.check_code_is_unchanged()
            supervise(tickets, start, patience)
            # Another side may still be at work, and `join` can then bring it this one's result.
            contacts = Contacts.of(tickets[0])
            ours.has_results = bool(contacts and contacts.view.missing)
        except BaseException as error:
            failure = error
            raise
        finally:
            lobby.close(failure)
            desk.close()


class _Joined(Child):
    is_here, is_detachable = False, True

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
