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

from mlxcluster import __version__, units
from mlxcluster.cluster import peers, telemetry
from mlxcluster.cluster.elastic.contacts import Contacts
from mlxcluster.cluster.launch import holders, job_folder
from mlxcluster.cluster.launch.join_barrier import AgentLink, JoinBarrier
from mlxcluster.cluster.launch.join_server import JoinServer
from mlxcluster.cluster.launch.spec import LaunchSpec, run_id
from mlxcluster.cluster.launch.supervisor import Child, ProcessTree, Timeouts, supervise
from mlxcluster.cluster.placement import PlacementSettings
from mlxcluster.cluster.shipping.bundle import FileBundle
from mlxcluster.cluster.shipping.redact import redact_files, without_keys
from mlxcluster.errors import ClusterError

log = logging.getLogger(__name__)


def launch(
    settings: PlacementSettings,
    words: Sequence[str],
    bundle: FileBundle,
    folder: str,
    start_here: Callable[[LaunchSpec], ProcessTree],
    timeouts: Timeouts,
) -> None:
    size, name, secret = settings.nodes or 1, settings.cluster_name, secrets.token_hex(32)
    peers.this_node()
    peers.known()  # Report a damaged file now, not at the first connection.
    for line in bundle.left_out():
        log.info(line)
    bundle.snapshot(Path(folder))
    redact_files(bundle, Path(folder))
    job = {"version": __version__, "name": name, "wanted": size, "words": without_keys(words)}
    job |= {"run": run_id(secret), "started_at": int(time.time()), **bundle.listing()}
    job |= {"variables": settings.variables(), "save_s": timeouts.save_s}
    on_demand = {place: digest for place, (_, digest) in bundle.on_demand.items()}
    job |= {"on_demand": on_demand, "file_key": secrets.token_hex(32)}
    barrier = JoinBarrier(size)

    def start(spec: LaunchSpec) -> Child:
        if spec.rank == 0:
            return Child(spec, start_here(spec))
        return _Joined(spec, barrier.agents[spec.rank - 1])

    with job_folder.holding(run_id(secret)) as ours:
        holders.note_originals(ours.path, {x: file for file, x in bundle.on_demand.values()})
        shared: Any = {"size": size, "secret": secret, "folder": folder, "name": name}
        shared |= {"job_folder": str(ours.path), "lead": settings.lead}
        specs = [LaunchSpec(rank=r, local_rank=0, local_size=1, **shared) for r in range(size)]
        code = settings.code or os.environ.get("MLXCLUSTER_CODE")
        join_server, failure = JoinServer(job, bundle.files, specs[0], code, barrier), None
        try:
            more = f"waits for {units.count(size - 1, 'more node')}" if size > 1 else "is open"
            join_server.invite(f"The cluster {name} {more}. On each other machine, run:")
            if not barrier.is_full:
                with telemetry.waiting(name, f"waiting for {size} nodes"):
                    barrier.fill(settings.join_timeout)
            bundle.check_code_is_unchanged()
            supervise(specs, start, timeouts)
            # Another side of a partition may still be running, and `join` can bring it this result.
            contacts = Contacts.of(specs[0])
            ours.has_results = bool(contacts and contacts.view.missing)
        except BaseException as error:
            failure = error
            raise
        finally:
            barrier.close(failure)
            join_server.close()


class _Joined(Child):
    is_here, is_detachable = False, True

    def __init__(self, spec: LaunchSpec, agent: AgentLink) -> None:
        super().__init__(spec, self, agent.host)
        self._agent, self._passed_on = agent, set[str]()
        self._code: int | None = None
        self._how_it_ended = "lost its connection"
        agent.on_message = self._on_message
        agent.send({"spec": asdict(spec)})

    def poll(self) -> int | None:
        for topic in self.spec.topics():
            if topic.startswith("listener-") and topic not in self._passed_on:
                self._passed_on.add(topic)
                self._agent.send({"topic": topic, "value": self.spec.read(topic)})
        return 1 if self._agent.gone and self._code is None else self._code

    def ask_to_stop(self) -> None:
        self._agent.send({"order": "stop"})

    def kill(self) -> None:
        self._agent.send({"order": "kill"})

    def wait(self) -> None:
        """The node's agent waits for the process."""

    def unreported_failure(self) -> ClusterError:
        return ClusterError(f"{self} {self._how_it_ended}.")

    def _on_message(self, message: dict[str, Any]) -> None:
        if message.get("topic") in [f"{kind}-{self.spec.rank}" for kind in ("report", "calling")]:
            with contextlib.suppress(OSError):
                self.spec.publish(message["topic"], message["value"])
        if "interrupted" in message:
            self._how_it_ended = "was interrupted"
        if "exit" in message:
            self._code = message["exit"]
