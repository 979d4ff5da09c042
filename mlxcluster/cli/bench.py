"""`mlxcluster bench`: the latency and bandwidth of a fleet's own links."""

import itertools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mlxcluster.cluster.placement import PlacementSettings
from mlxcluster.collectives import Group
from mlxcluster.command import Command, Session
from mlxcluster.errors import InputError
from mlxcluster.settings import setting
from mlxcluster.transport.handshake import plain_address
from mlxcluster.transport.interfaces import interfaces

SIZES = (1 << 12, 1 << 16, 1 << 20, 1 << 24, 1 << 27)
# With more ranks than this, only rank 0's links are measured.
ALL_PAIRS = 6


@dataclass(frozen=True, kw_only=True)
class BenchSettings(PlacementSettings):
    """Benchmark."""

    seconds: float = setting(0.5, "About how long each measurement takes.", above=0, at_most=60)


def run(settings: BenchSettings, session: Session) -> None:
    group, display = session.group, session.display
    if group.size == 1:
        raise InputError("One rank has no links to measure. Pass --hostfile FILE, or --local 2.")
    links = []
    for a, b in itertools.combinations(range(group.size), 2):
        if a == 0 or group.size <= ALL_PAIRS:
            pair = group.split(int(group.rank in (a, b)))
            row = _measure_link(pair, settings.seconds) if group.rank in (a, b) else None
            links.append([f"{a} - {b}", *group.gather_json(row)[a]])
    display.summary({"Ranks": ", ".join(group.name(rank) for rank in range(group.size))})
    display.table(["Ranks", "Network", "Encrypted", "Round trip", "Bandwidth"], links)

    rows = []
    for size in SIZES:
        x = np.ones(size // 4, np.float32)
        seconds = _time(group, lambda x=x: group.all_reduce(x), settings.seconds)  # type: ignore[misc]
        label = f"{size >> 20} MiB" if size >> 20 else f"{size >> 10} KiB"
        rows.append([label, f"{seconds * 1e3:.3f} ms", _rate(size / seconds)])
        if seconds > settings.seconds:
            break  # The next size would take too long on this network.
    display.table([f"All-reduce by {group.transport}", "Time", "Of payload"], rows)


def _measure_link(pair: Group, seconds: float) -> list[str]:
    def there_and_back(size: int) -> float:
        payload, nothing = np.zeros(size, np.uint8), np.zeros(0, np.uint8)
        return _time(pair, lambda: pair.all_gather(nothing if pair.rank else payload), seconds)

    # A barrier takes one one-way latency, since both ranks send at once.
    round_trip = 2 * _time(pair, pair.barrier, seconds)
    for size in SIZES[1:-1]:
        if (taken := there_and_back(size)) > seconds / 10:
            break
    link = pair.link(1 - pair.rank)
    address = str(plain_address(link.sock.getsockname()[0]))
    names = [f"{x.kind} ({x.name}, {address})" for x in interfaces() if x.address == address]
    encrypted = "yes" if link.encrypted else "no"
    return [
        (names or ["loopback"])[0],
        encrypted,
        f"{round_trip * 1e3:.3f} ms",
        _rate(size / taken),
    ]


def _time(group: Group, work: Callable[[], object], seconds: float) -> float:
    """The median time over five batches of calls, each timed by its slowest rank."""

    def batch(calls: int) -> float:
        group.barrier()
        began = time.perf_counter()
        for _ in range(calls):
            work()
        return group.all_reduce((time.perf_counter() - began) / calls, op="max")

    calls = max(1, int(seconds / 5 / batch(1)))
    return statistics.median(batch(calls) for _ in range(5))


def _rate(bytes_per_s: float) -> str:
    bits = 8 * bytes_per_s
    return f"{bits / 1e9:.1f} Gbit/s" if bits >= 1e9 else f"{bits / 1e6:.0f} Mbit/s"


COMMAND = Command("Measure the latency and bandwidth between ranks.", BenchSettings, run)
