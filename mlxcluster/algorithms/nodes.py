"""Each rank's memory and speed, by which layers and work are placed."""

import socket
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from mlxcluster.arrays import Arrays, capacity
from mlxcluster.collectives import Group

# A short benchmark is rough, so ranks within this factor of the fastest count as its equals.
AS_FAST = 0.75


class Node(NamedTuple):
    name: str
    memory_bytes: float  # Infinite where it is not known.
    flops: float = 1.0


class Measurement(NamedTuple):
    device: str  # Equal for ranks that share their memory.
    memory_bytes: float
    flops: float


def measure(xp: Arrays, *, timed: bool) -> Measurement:
    gpu = xp.device if xp.device.startswith("cuda") else ""
    flops = capacity.sustained_flops(xp) if timed else 1.0
    return Measurement(f"{socket.gethostname()} {gpu}", capacity.memory_bytes(xp), flops)


def nodes_from(names: Sequence[str], measurements: Sequence[Measurement]) -> list[Node]:
    """Ranks on one device get equal shares of its memory."""
    sharers = Counter(device for device, _, _ in measurements)
    fastest = max((flops for _, _, flops in measurements), default=1.0)
    return [
        Node(name, memory / sharers[device], fastest if flops > AS_FAST * fastest else flops)
        for name, (device, memory, flops) in zip(names, measurements, strict=True)
    ]


def gather_nodes(group: Group, xp: Arrays, *, timed: bool = True) -> list[Node]:
    """Only the ratios of speeds count, so a lone rank is not timed."""
    measurements = group.gather_json(measure(xp, timed=timed and group.size > 1))
    return nodes_from([group.name(rank) for rank in range(group.size)], measurements)
