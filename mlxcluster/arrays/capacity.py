"""How much a device can hold, and how fast it multiplies."""

import time
from collections.abc import Iterator

import numpy as np
import psutil

from mlxcluster.arrays.hardware import DeviceMemory, hardware_of
from mlxcluster.arrays.protocol import Arrays

BENCHMARK_S = 0.2


def memory_bytes(xp: Arrays) -> int:
    """The memory that arrays may take in all, including what this process holds already."""
    memory = hardware_of(xp.device).memory()
    return memory.held_bytes + _free_bytes(memory)


def free_bytes(xp: Arrays) -> int:
    """The memory that arrays may take beyond what this process holds."""
    return _free_bytes(hardware_of(xp.device).memory())


def pool_of(host: str, device: str) -> tuple[str, str]:
    """Ranks with equal pools share their memory. On a Mac, Metal, MPS and the CPU all do."""
    return host, device if device.startswith("cuda") else "system"


def _free_bytes(memory: DeviceMemory) -> int:
    free = max(0, memory.limit_bytes - memory.held_bytes)
    return int(min(free, psutil.virtual_memory().available) if memory.is_unified else free)


def sustained_flops(xp: Arrays, n: int = 384) -> float:
    """The mean float32 FLOP/s of matrix products over `BENCHMARK_S`.

    Not the best product's: one can slip in between other programs' time slices, which makes a busy
    machine look idle. The slowest is left out, since a single stall would outweigh the rest.
    """
    times, products, spent = _product_seconds(xp, n), 0, 0.0
    next(times)  # Warm-up.
    slowest = next(times)
    while spent < BENCHMARK_S:
        took = next(times)
        products, spent, slowest = products + 1, spent + min(took, slowest), max(took, slowest)
    return 2 * n**3 * products / spent


def _product_seconds(xp: Arrays, n: int) -> Iterator[float]:
    x = xp.asarray(np.ones((n, n), np.float32))
    while True:
        began = time.perf_counter()
        xp.to_host((x @ x)[0])
        yield time.perf_counter() - began
