"""Announcing a cluster on the local network, and listing those nearby, by multicast DNS.

An announcement is a hint and no more: anyone can make one, and only pairing is trusted.
"""

import contextlib
import logging
import re
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import NamedTuple

import zeroconf

from mlxcluster.cluster.discovery.awdl import Radio
from mlxcluster.errors import InputError
from mlxcluster.transport.interfaces import interfaces, uses_airdrop
from mlxcluster.transport.routes import LOOPBACK

log = logging.getLogger(__name__)

SERVICE = "_mlxcluster._tcp.local."
QUEUE = "queue"
# How soon a new interface, or a new count of nodes, is noticed.
REFRESH_S = 0.5
NO_MULTICAST = (
    "A VPN such as Tailscale carries no multicast, and macOS may deny this terminal Local Network "
    "access. Then use the `mlxcluster join HOST:PORT` line that the first node shows."
)


class Endpoint(NamedTuple):
    addresses: tuple[str, ...]
    port: int


@dataclass(frozen=True)
class Cluster:
    name: str
    host: str
    nodes: int
    wanted: int
    started_at: float
    port: int
    addresses: tuple[str, ...] = ()
    # "waiting" for nodes, "open" (running, and takes more), "closed" or "queue".
    state: str = "waiting"
    # Every node of a run announces it. Listings use rank 0 of the newest epoch.
    run: str = ""
    epoch: int = -1
    rank: int = 0

    @property
    def has_room(self) -> bool:
        is_short = self.state == "waiting" and self.nodes < self.wanted
        return is_short or self.state in ("open", QUEUE)

    @property
    def endpoint(self) -> Endpoint:
        return Endpoint(self.addresses, self.port)

    def cells(self) -> list[str]:
        minutes = max(0, round(time.time() - self.started_at)) // 60
        age = f"{minutes // 60} h {minutes % 60} min" if minutes >= 60 else f"{minutes} min"
        nodes = {"waiting": f"of {self.wanted}", QUEUE: "for jobs"}.get(self.state, "at work")
        return [self.name, self.host, f"{self.nodes} {nodes}", age]


COLUMNS = ["Name", "Host", "Nodes", "Age"]


class _Watcher:
    """Restarts zeroconf when the interfaces change, since it binds them only at its start."""

    def __init__(self) -> None:
        self._stop = threading.Event()
        self._radio = Radio() if uses_airdrop() else None
        self._thread = threading.Thread(target=self._watch, name="discovery", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stop.set()
        self._thread.join(5.0)

    def _watch(self) -> None:
        while not self._stop.is_set():
            addresses = _ipv4_addresses()
            try:
                with zeroconf.Zeroconf([*addresses, LOOPBACK]) as network:
                    tick = self._begin(network, addresses)
                    while not self._stop.wait(REFRESH_S) and _ipv4_addresses() == addresses:
                        tick()
                        self._use_radio()
            except (OSError, RuntimeError, zeroconf.Error) as error:
                log.debug(f"Discovery starts again, after: {error!r}")
                self._stop.wait(1.0)
        if self._radio:
            self._radio.close()

    def _use_radio(self) -> None:
        if self._radio:
            try:
                self._tune(self._radio)
            except OSError as error:
                log.warning(f"Going on without the AirDrop radio: {error}.")
                self._radio.close()
                self._radio = None

    def _tune(self, radio: Radio) -> None:
        raise NotImplementedError

    def _begin(self, network: zeroconf.Zeroconf, addresses: list[str]) -> Callable[[], None]:
        raise NotImplementedError


class Announcer(_Watcher):
    def __init__(self, describe: Callable[[], Cluster]) -> None:
        self._describe, self._id = describe, secrets.token_hex(6)
        super().__init__()

    def _record(self, cluster: Cluster, addresses: list[str]) -> zeroconf.ServiceInfo:
        fields = {k: x for k, x in asdict(cluster).items() if k not in Endpoint._fields}
        return zeroconf.ServiceInfo(
            SERVICE,
            f"{self._id}.{SERVICE}",
            port=cluster.port,
            properties={field: str(value)[:100] for field, value in fields.items()},
            server=f"mlxcluster-{self._id}.local.",
            parsed_addresses=addresses or [LOOPBACK],
            other_ttl=120,  # So that a machine which was unplugged drops off the lists.
        )

    def _tune(self, radio: Radio) -> None:
        radio.announce(self._id, self._record(self._describe(), []))

    def _begin(self, network: zeroconf.Zeroconf, addresses: list[str]) -> Callable[[], None]:
        shown = self._describe()

        def tick() -> None:
            nonlocal shown
            if (now := self._describe()) != shown:
                network.update_service(self._record(shown := now, addresses))

        # The id is random, so there is no need to spend a second probing for a clash.
        network.register_service(self._record(shown, addresses), cooperating_responders=True)
        return tick


class Browser(_Watcher):
    def __init__(self) -> None:
        self._found: dict[str, Cluster] = {}
        self._in_range: dict[str, Cluster] = {}
        super().__init__()

    def clusters(self) -> list[Cluster]:
        """One entry per run."""
        by_run = {node.run or node.endpoint: node for node in reversed(self._nodes())}
        return sorted(by_run.values(), key=lambda c: (c.name, c.host, c.port))

    def endpoints(self, cluster: Cluster) -> list[Endpoint]:
        """The endpoints of all nodes of that cluster's run, rank 0's first."""
        same = [node.endpoint for node in self._nodes() if cluster.run and node.run == cluster.run]
        return same or [cluster.endpoint]

    def _nodes(self) -> list[Cluster]:
        nodes = self._in_range | self._found  # A network is faster than the radio.
        return sorted(nodes.values(), key=lambda node: (-node.epoch, node.rank))

    def _tune(self, radio: Radio) -> None:
        heard = radio.listen(SERVICE)
        self._in_range = {name: node for name, info in heard.items() if (node := _parse(info))}

    def _begin(self, network: zeroconf.Zeroconf, addresses: list[str]) -> Callable[[], None]:
        def changed(name: str, state_change: zeroconf.ServiceStateChange, **_: object) -> None:
            gone = state_change is zeroconf.ServiceStateChange.Removed
            info = None if gone else network.get_service_info(SERVICE, name, timeout=1500)
            if cluster := info and _parse(info):
                self._found[name] = cluster
            elif gone:
                self._found.pop(name, None)

        self._found = {}
        zeroconf.ServiceBrowser(network, SERVICE, [changed])
        return lambda: None


def _parse(info: zeroconf.ServiceInfo) -> Cluster | None:
    text = {key: value or "" for key, value in info.decoded_properties.items()}
    with contextlib.suppress(KeyError, ValueError, OverflowError):
        numbers = int(text["nodes"]), int(text["wanted"]), int(float(text["started_at"]))
        name, host, state, run = (printable(text[x]) for x in ("name", "host", "state", "run"))
        endpoint, place = tuple(info.parsed_addresses()), (int(text["epoch"]), int(text["rank"]))
        return Cluster(name, host, *numbers, info.port or 0, endpoint, state, run, *place)
    return None


def parse_endpoint(text: str) -> Endpoint | None:
    """None unless it is meant as HOST:PORT."""
    if ":" not in text:
        return None
    found = re.fullmatch(r"\[?([\w.:%-]+?)\]?:(\d{1,5})", text.strip(), re.ASCII)
    if not found or not 0 < int(found[2]) < 1 << 16:
        raise InputError(f"{text!r} is neither a cluster's name nor HOST:PORT.")
    return Endpoint((found[1],), int(found[2]))


def printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else "?" for letter in text[:64])


def _ipv4_addresses() -> list[str]:
    return [face.address for face in interfaces() if ":" not in face.address]
