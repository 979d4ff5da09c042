"""`mlxcluster join`: work as one node of a cluster nearby."""

import contextlib
import logging
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass

from mlxcluster.cluster import pairing, peers, telemetry
from mlxcluster.cluster.discovery.mdns import (
    NO_MULTICAST,
    Browser,
    Cluster,
    Endpoint,
    parse_endpoint,
)
from mlxcluster.cluster.launch import node_agent
from mlxcluster.cluster.launch.dialing import Unreachable
from mlxcluster.cluster.placement import DeviceSettings, PlacementSettings
from mlxcluster.command import Command, Session
from mlxcluster.errors import ClusterError, InputError
from mlxcluster.jobs import contact
from mlxcluster.jobs.spec import WorkerSettings
from mlxcluster.jobs.worker.joining import work_for
from mlxcluster.settings import options, setting

log = logging.getLogger(__name__)

# How long to listen for other clusters before taking the only one.
SETTLE_S = 1.0
RETRY_S = 3.0


@dataclass(frozen=True, kw_only=True)
class JoinSettings(DeviceSettings, WorkerSettings):
    """Joining."""

    cluster: str | None = setting(
        None,
        "A cluster's name, or HOST:PORT. Without it, a terminal shows a list to pick from, and "
        "anything else takes the only cluster that has room.",
        metavar="NAME",
        positional=True,
    )
    code: str | None = setting(
        None,
        "The code that the first node shows, needed once. By default MLXCLUSTER_CODE, or else it "
        "is asked for.",
        metavar="CODE",
        aliases=("--token",),
    )
    fingerprint: str | None = setting(
        None,
        "Join only the queue that `up` shows this for. By default MLXCLUSTER_FINGERPRINT.",
        metavar="HEX",
    )
    stay: bool = setting(False, "After a job, wait for the next one, until stopped.")
    lead: bool = setting(False, options(PlacementSettings)["lead"].help)
    join_timeout: float = setting(
        60.0, "How long to look for the cluster.", metavar="SECONDS", above=0
    )


def run(settings: JoinSettings, session: Session) -> None:
    placement = PlacementSettings(backend=settings.backend, device=settings.device).placement()
    code = settings.code or os.environ.get("MLXCLUSTER_CODE") or None
    offer = node_agent.Offer(f"{placement.backend}:{placement.device}", code, settings.lead)
    address = parse_endpoint(settings.cluster or "")
    pinned, known = contact.pinned(settings.fingerprint), peers.known()
    with contextlib.nullcontext() if address else contextlib.closing(Browser()) as browser:
        tried: set[str] = set()
        nothing, may_ask = contextlib.nullcontext(), _may_ask(settings)
        wrong_codes, key = 0, None
        while True:
            try:
                # So that `stop` and --detach find a node that has no job yet.
                with telemetry.waiting("join", "waiting for a job") if settings.stay else nothing:
                    paired = _reach(address, settings, code) if address else None
                    if browser:
                        cluster = _choose(browser, settings, tried)
                        tried.add(key := cluster.run)
                        paired = _pair(browser.endpoints(cluster), code, cluster.name, may_ask)
                assert paired
                with contextlib.closing(paired.link):
                    job = node_agent.ask_for_work(paired)
                    if pinned or "queue" in job:
                        work_for(
                            contact.verify_queue(paired.link, job, pinned, known), job, settings
                        )
                    node_agent.take_part(paired, job, offer)
            except ClusterError as error:
                # Each try gives whoever answers one guess at our code, and uses up one of their
                # allowed attempts.
                wrong_codes += isinstance(error, pairing.WrongCode)
                gives_up = wrong_codes >= (1 if address else pairing.GUESSES_PER_ADDRESS)
                if not settings.stay or gives_up or isinstance(error, InputError):
                    raise
                log.warning(error)
                if isinstance(error, Unreachable):
                    tried -= {key}
            if not settings.stay:
                return
            log.info("Waiting for the next job.")
            time.sleep(0 if key in tried else RETRY_S)


def _reach(endpoint: Endpoint, settings: JoinSettings, code: str | None) -> pairing.Paired:
    deadline = time.monotonic() + settings.join_timeout
    while True:
        try:
            return _pair([endpoint], code, endpoint.addresses[0], _may_ask(settings))
        except Unreachable:
            if time.monotonic() > deadline and not settings.stay:
                raise
            time.sleep(0.5)


def _choose(browser: Browser, settings: JoinSettings, tried: set[str]) -> Cluster:
    if not settings.cluster and not tried and not settings.stay and _can_ask():
        from mlxcluster.tui.picker import Picker

        if picked := Picker(browser.clusters).run():
            return picked
        raise KeyboardInterrupt
    name, began = (settings.cluster or "").lower(), time.monotonic()
    while True:
        waited_s, nearby = time.monotonic() - began, browser.clusters()
        named = [c for c in nearby if name in ("", c.name.lower())]
        fits = [c for c in named if c.has_room and c.run not in tried]
        fits = [c for c in fits if c.state == "waiting"] or fits
        if len(fits) > 1 and not settings.stay:
            options = ", ".join(f"{c.name} ({c.addresses[0]}:{c.port})" for c in fits)
            raise InputError(f"Several clusters have room: {options}. Name one, or its address.")
        if fits and (name or waited_s > SETTLE_S):
            return fits[0]
        if waited_s > settings.join_timeout and not settings.stay:
            seen = ", ".join(f"{c.name} (nodes: {c.cells()[2]})" for c in nearby)
            raise ClusterError(
                f"No cluster{f' named {settings.cluster}' * bool(name)} with room was found within "
                f"{settings.join_timeout:g} s. {f'Nearby: {seen}.' if seen else NO_MULTICAST}"
            )
        time.sleep(0.05)


def _pair(
    endpoints: Sequence[Endpoint], code: str | None, name: str, may_ask: bool
) -> pairing.Paired:
    """Pair with a cluster. It reconnects after each prompt, so the user may take their time."""
    while True:
        try:
            return node_agent.pair(endpoints, code)
        except pairing.NeedsCode as error:
            if not may_ask:
                raise type(error)(f"Cannot join {name}. {error}") from None
            if code:
                log.warning(error)
        code = None
        while code is None:
            try:
                pairing.plain_code(typed := input(f"The pairing code that {name} shows: "))
                code = typed
            except EOFError:
                raise KeyboardInterrupt from None
            except InputError as error:
                log.warning(error)


def _may_ask(settings: JoinSettings) -> bool:
    return _can_ask() and bool(settings.cluster or not settings.stay)


def _can_ask() -> bool:
    return sys.stdin.isatty() and sys.stdout.isatty()


COMMAND = Command(
    "Work as a node of a cluster, or for a queue, on the local network.", JoinSettings, run
)
