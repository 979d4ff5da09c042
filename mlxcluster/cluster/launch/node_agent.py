"""The node agent behind `mlxcluster join`: pair, fetch the job, and run one rank of it."""

import contextlib
import functools
import json
import logging
import queue
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mlxcluster import __version__, paths
from mlxcluster.cluster import pairing, telemetry
from mlxcluster.cluster.discovery.mdns import Endpoint, printable
from mlxcluster.cluster.elastic.contacts import Contacts
from mlxcluster.cluster.launch import job_folder
from mlxcluster.cluster.launch.agent import run_rank
from mlxcluster.cluster.launch.dialing import Unreachable, first_to_answer
from mlxcluster.cluster.launch.job_folder import JobFolder
from mlxcluster.cluster.launch.join_barrier import MAX_MESSAGE_BYTES, SILENCE_S, AgentLink
from mlxcluster.cluster.launch.join_server import JoinServer
from mlxcluster.cluster.launch.spec import LaunchSpec
from mlxcluster.cluster.launch.supervisor import (
    INTERRUPTED,
    ExitReport,
    describe_exit,
    private_folder,
    start_rank,
)
from mlxcluster.cluster.shipping import transfer
from mlxcluster.errors import ClusterError
from mlxcluster.transport import tcp
from mlxcluster.transport.frames import FrameError
from mlxcluster.transport.link import Link

log = logging.getLogger(__name__)

BEAT_S = 2.0


@dataclass(frozen=True)
class Offer:
    """This node's own settings for a job."""

    entry: str  # Its backend and device.
    code: str | None = None  # The pairing code for nodes that join through this one.
    lead: bool = False


def pair(endpoints: Sequence[Endpoint], code: str | None) -> pairing.Paired:
    """Pair with any node that has a key for this one, or by the code with the first to answer."""
    strangers, problem = [], None
    for endpoint in endpoints:
        try:
            return _pair_at(endpoint, code if len(endpoints) == 1 else None)
        except pairing.NeedsCode:
            if len(endpoints) == 1:
                raise
            strangers.append(endpoint)
        except Unreachable as error:
            problem = problem or error
    if strangers:
        return _pair_at(strangers[0], code)
    raise problem or Unreachable("None of its nodes is announced any more.")


def _pair_at(endpoint: Endpoint, code: str | None) -> pairing.Paired:
    where = f"{endpoint.addresses[0]}:{endpoint.port}"
    with contextlib.ExitStack() as on_error:
        sock = on_error.enter_context(first_to_answer(*endpoint))
        try:
            paired = pairing.initiate(sock, code)
        except FrameError as error:
            raise ClusterError(f"Cannot pair with {where}: it {error}.") from None
        except OSError as error:
            raise Unreachable(f"Cannot pair with {where}: {error}.") from None
        on_error.pop_all()
    return paired


def ask_for_work(paired: pairing.Paired) -> dict[str, Any]:
    """Returns the job's description, or a queue's greeting."""
    try:
        paired.link.send_object({"for": "work"}, SILENCE_S)
        return paired.link.receive_object(MAX_MESSAGE_BYTES, transfer.TIMEOUT_S)
    except (OSError, FrameError) as error:
        raise Unreachable(f"{printable(paired.host)} did not answer: {error}.") from None


def take_part(paired: pairing.Paired, job: Mapping[str, Any], offer: Offer) -> None:
    """Fetch and run the job. Returns if it ends well."""
    link, host = paired.link, printable(paired.host)
    with contextlib.closing(link), contextlib.ExitStack() as stack:
        try:
            if "ended" in job:
                raise ClusterError(f"Cannot join the job on {host}: {job['ended']}.")
            folder = stack.enter_context(job_folder.holding(job["run"]))
            with folder.receiving(later=job["on_demand"]):
                _prepare(link, job, folder.path)
        except (OSError, FrameError) as error:
            raise Unreachable(f"Fetching the job from {host} failed: {error}.") from None
        log.info(f"Joined {printable(job['name'])} on {host}.")
        _Rank(AgentLink(link, host), job, folder, offer).run()
    log.info("The job is done.")


def _prepare(link: Link, job: Mapping[str, Any], folder: Path) -> None:
    try:
        if job["version"] != __version__:
            raise ClusterError(
                f"It has mlxcluster {__version__}, and the first node {job['version']}. "
                "Install one release on both."
            )
        if missing := transfer.missing_packages(job):
            raise ClusterError(
                f"The job imports {', '.join(missing)}. Install that, and join again."
            )
        transfer.unpack(link, job, folder, log.info)
    except ClusterError as error:
        link.send_object({"problem": str(error)}, SILENCE_S)
        raise
    link.send_object({"ready": True}, SILENCE_S)


class _Rank:
    """This node's rank. It follows the launcher's orders until the job has become elastic."""

    def __init__(
        self, launcher: AgentLink, job: Mapping[str, Any], folder: JobFolder, offer: Offer
    ) -> None:
        self._launcher, self._job, self._folder, self._offer = launcher, job, folder, offer
        self._orders: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._reason, self._ended = "", threading.Event()
        self._address = tcp.far_address(launcher.link.sock)
        self._port = launcher.link.sock.getpeername()[1]
        self._spec: LaunchSpec | None = None

    def run(self) -> None:
        for work in (self._listen, self._beat):
            threading.Thread(target=work, daemon=True).start()
        try:
            with telemetry.waiting(self._job["name"], "waiting for the other nodes"):
                given = self._await_spec()
            if given and self._work(given):
                return
            self._await_spec()
        except KeyboardInterrupt:
            self._launcher.send({"interrupted": True})
            raise
        finally:
            self._ended.set()
        if self._reason:
            raise ClusterError(f"The job on {self._launcher.host} ended: {self._reason}")

    def _await_spec(self) -> LaunchSpec | None:
        """None once the job has ended."""
        while not self._ended.is_set():
            with contextlib.suppress(queue.Empty):
                if "spec" in (order := self._orders.get(timeout=0.1)):
                    return LaunchSpec(**order["spec"])
        return None

    def _work(self, given: LaunchSpec) -> bool:
        """Run the rank. True if the job became elastic, so that the rank's exit is the outcome."""
        job, folder, offer = self._job, self._folder.path, self._offer
        (here := transfer.inside(folder, job["working_folder"])).mkdir(parents=True, exist_ok=True)
        places = {typed: str(transfer.inside(folder, x)) for typed, x in job["copies"].items()}
        variables = job["variables"] | {paths.VARIABLE: json.dumps(places)}
        ours: Any = {"job_folder": str(folder), "entry": offer.entry, "lead": offer.lead}
        ours["contacts"] = given.contacts and given.contacts | {"address": self._address}
        holder = {"address": self._address, "port": self._port}
        ours["holders"] = holder | {"run": job["run"], "key": job["file_key"]}
        with private_folder() as store:
            self._spec = spec = replace(given, folder=store, leader_hosts=(self._address,), **ours)
            log.info(
                "It is under way, so this node will start at a later step."
                if spec.contacts
                else f"Working as rank {spec.rank} of {spec.size}."
            )

            start = functools.partial(start_rank, job["words"], spec, variables, cwd=here)

            def pass_on(notice: dict[str, Any]) -> None:
                if not self._is_elastic():
                    self._launcher.send(notice)
                elif (contacts := Contacts.of(spec)) and contacts.is_first:
                    if not self._folder.has_results:
                        join_server.invite(
                            f"This node now leads {job['name']}. To add another, run:"
                        )
                    self._folder.has_results = True

            with contextlib.closing(
                JoinServer(job, transfer.cached(job), spec, offer.code)
            ) as join_server:
                code = run_rank(spec, start, self._orders, pass_on, job["save_s"])
            if not self._is_elastic():
                self._launcher.send({"exit": code})
                return False
            has_run_folder = any((folder / x).exists() for x in (job_folder.RUN, job_folder.ORIGIN))
            if self._folder.has_results and not has_run_folder:
                log.info(f"What the job wrote on this node is in {here}.")
            if code:
                raise _rank_error(spec, code)
        return True

    def _is_elastic(self) -> bool:
        return bool((spec := self._spec) and (spec.contacts or Contacts.of(spec)))

    def _listen(self) -> None:
        nodes = 0
        try:
            while "ended" not in (
                message := self._launcher.link.receive_object(MAX_MESSAGE_BYTES, SILENCE_S)
            ):
                if "nodes" in message:
                    if nodes < (nodes := max(nodes, message["nodes"])) < self._job["wanted"]:
                        log.info(f"Waiting, with {nodes} of {self._job['wanted']} nodes.")
                elif not self._is_elastic():
                    self._orders.put(message)
                if message.get("spec", {}).get("contacts"):
                    self._launcher.link.close()
                    return
            self._reason = message["ended"]
        except (OSError, FrameError):
            self._reason = "the connection to it was lost."
        if not self._is_elastic():
            self._orders.put({"order": "stop"})
        self._ended.set()

    def _beat(self) -> None:
        while not self._ended.is_set():
            self._launcher.send({"alive": True})
            self._ended.wait(BEAT_S)


def _rank_error(spec: LaunchSpec, code: int) -> BaseException:
    if not (said := spec.read(f"report-{spec.rank}")):
        return ClusterError(f"This node's rank {describe_exit(code)}")
    return KeyboardInterrupt() if said["exit_code"] == INTERRUPTED else ExitReport(**said).error()
