"""Each rank's memory, speed and links, by which layers and work are placed."""

import math
import os
import socket
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from mlxcluster import units
from mlxcluster.arrays import Arrays, capacity
from mlxcluster.arrays.protocol import takes_cpu_path
from mlxcluster.collectives import Group
from mlxcluster.settings import Settings, setting

MAX_MEMORY = "MLXCLUSTER_MAX_MEMORY"
# A short benchmark is rough, so ranks within this factor of the fastest count as its equals.
AS_FAST = 0.75
# Python with a framework and transformers, which on a CPU take the same memory as the arrays.
PROCESS_BYTES = 500 * 2**20


@dataclass(frozen=True, kw_only=True)
class MemorySettings(Settings):
    """Ranks."""

    max_memory: str | None = setting(
        None,
        "What each rank may use, such as 6GB or 800MB. By default all that its device has free. "
        f"A machine can set a lower limit of its own in {MAX_MEMORY}.",
        metavar="SIZE",
    )

    def allowed_bytes(self, *, is_here: bool = True) -> float:
        """The limit on a rank, on this machine or on another."""
        own = os.environ.get(MAX_MEMORY, "").strip() if is_here else ""
        limits = [(self.max_memory, "--max-memory"), (own or None, MAX_MEMORY)]
        return min(units.parse_limit(*limit) for limit in limits)


class Node(NamedTuple):
    name: str
    memory_bytes: float  # Infinite where it is not known.
    flops: float = 1.0
    process_bytes: float = 0.0
    allowed_bytes: float = math.inf  # --max-memory, which `memory_bytes` is within.
    links: Sequence[float] = ()  # Bytes a second to each rank, if they are known.
    is_gpu: bool = False
    host: str = ""

    @property
    def room_bytes(self) -> float:
        return self.memory_bytes - self.process_bytes

    def link_to(self, rank: int) -> float:
        return (self.links and self.links[rank]) or math.inf


# The ranks as nodes. Given True, with their speeds, which take a moment to measure.
NodeProbe: TypeAlias = Callable[[bool], list[Node]]


class Measurement(NamedTuple):
    host: str
    device: str
    memory_bytes: float
    allowed_bytes: float = math.inf
    flops: float = 1.0


def measure(xp: Arrays, allowed_bytes: float = math.inf) -> Measurement:
    """Call this before loading a model, since what other local ranks hold counts as taken."""
    return Measurement(socket.gethostname(), xp.device, capacity.memory_bytes(xp), allowed_bytes)


def nodes_from(names: Sequence[str], measurements: Sequence[Measurement]) -> list[Node]:
    """Ranks that share their memory get equal shares of it."""
    memories = [capacity.pool_of(x.host, x.device) for x in measurements]
    sharers = Counter(memories)
    fastest = max((x.flops for x in measurements), default=1.0)
    return [
        Node(
            name,
            min(x.memory_bytes / sharers[memory], x.allowed_bytes),
            fastest if x.flops > AS_FAST * fastest else x.flops,
            PROCESS_BYTES * (x.device == "cpu"),
            x.allowed_bytes,
            is_gpu=not takes_cpu_path(x.device),
            host=x.host,
        )
        for name, x, memory in zip(names, measurements, memories, strict=True)
    ]


def rank_speeds(group: Group, xp: Arrays) -> list[float]:
    """Each rank's own FLOP/s, even where ranks share a device. A collective."""
    return [node.flops for node in _named(group, _gather(group, xp, measure(xp), True))]


def node_probe(group: Group, xp: Arrays, mine: Measurement) -> NodeProbe:
    """Each call of the probe is a collective."""

    def probe(timed: bool) -> list[Node]:
        nodes = _named(group, _evened(_gather(group, xp, mine, timed)))
        return [node._replace(links=group.link_speeds(rank)) for rank, node in enumerate(nodes)]

    return probe


def _gather(group: Group, xp: Arrays, mine: Measurement, timed: bool) -> list[Measurement]:
    """Only the ratios of speeds count, so a lone rank is not timed."""
    flops = capacity.sustained_flops(xp) if timed and group.size > 1 else 1.0
    return [Measurement(*x) for x in group.gather_json(mine._replace(flops=flops), "probe")]


def _named(group: Group, measurements: Sequence[Measurement]) -> list[Node]:
    return nodes_from([group.name(rank) for rank in range(group.size)], measurements)


def _evened(measurements: Sequence[Measurement]) -> list[Measurement]:
    """Average the speeds of ranks on one device, which differ only by contention."""
    by_device = defaultdict(list)
    for x in measurements:
        by_device[x.host, x.device].append(x.flops)
    return [x._replace(flops=statistics.fmean(by_device[x.host, x.device])) for x in measurements]
