"""The ranks as places to put things: how much each can hold, and how fast it is."""

import math
import socket
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from mlxcluster.arrays import Arrays, capacity
from mlxcluster.collectives import Group


class Node(NamedTuple):
    name: str
    memory_bytes: float  # Infinite where it is not known.
    flops: float = 1.0


def survey(group: Group, xp: Arrays) -> list[Node]:
    """Ranks that share a device share its memory."""
    mine = _place(xp.device), capacity.memory_bytes(xp), capacity.flops(xp, 384)
    places, memories, speeds = zip(*group.gather_json(mine), strict=True)
    sharers = Counter(places)
    return [
        Node(group.name(rank), memories[rank] / sharers[place], speed)
        for rank, (place, speed) in enumerate(zip(places, settled(speeds), strict=True))
    ]


def in_bytes(count: float) -> str:
    if math.isinf(count):
        return "?"
    power = min(3, max(0, int(math.log10(count + 1)) // 3))
    return f"{count / 1000**power:.{int(power > 0)}f} {('B', 'kB', 'MB', 'GB')[power]}"


def _place(device: str) -> str:
    return f"{socket.gethostname()} {device if device.startswith('cuda') else ''}"


def settled(speeds: Sequence[float]) -> list[float]:
    """A short timing is rough, so ranks within a quarter of the fastest count as its equals."""
    return [max(speeds) if speed > 0.75 * max(speeds) else speed for speed in speeds]
