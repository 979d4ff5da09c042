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
    names = map(group.name, range(group.size))
    return list(map(Node, names, memories(group, xp), speeds(group, xp)))


def memories(group: Group, xp: Arrays) -> list[float]:
    """Each rank's bytes. Ranks that share a device share its memory."""
    found = group.gather_json([_place(xp.device), capacity.memory_bytes(xp)])
    sharers = Counter(place for place, _ in found)
    return [memory / sharers[place] for place, memory in found]


def speeds(group: Group, xp: Arrays) -> list[float]:
    """Only their ratios count, so a lone rank is not timed."""
    return settled(group.gather_json(capacity.sustained_flops(xp) if group.size > 1 else 1.0))


def in_bytes(count: float) -> str:
    if math.isinf(count):
        return "?"
    power = min(3, max(0, int(math.log10(count + 1)) // 3))
    return f"{count / 1000**power:.{int(power > 0)}f} {('B', 'kB', 'MB', 'GB')[power]}"


def _place(device: str) -> str:
    return f"{socket.gethostname()} {device if device.startswith('cuda') else ''}"


def settled(flops: Sequence[float]) -> list[float]:
    """A short timing is rough, so ranks within a quarter of the fastest count as its equals."""
    return [max(flops) if each > 0.75 * max(flops) else each for each in flops]
