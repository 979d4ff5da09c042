"""How much a device can hold, and how fast it multiplies."""

import math
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import psutil

from mlxcluster.arrays.protocol import Arrays

BENCHMARK_S = 0.2


class DeviceMemory(NamedTuple):
    held_bytes: int  # By this process, with the freed buffers that its framework keeps.
    limit_bytes: float  # The most that the device would let it hold.
    is_unified: bool  # Whether it is the system's memory, which other programs use too.


def memory_bytes(xp: Arrays) -> int:
    """The memory that arrays may take in all, including what this process holds already."""
    memory = _device_memory(xp)
    return memory.held_bytes + _free_bytes(memory)


def free_bytes(xp: Arrays) -> int:
    """The memory that arrays may take beyond what this process holds."""
    return _free_bytes(_device_memory(xp))


def pool_of(host: str, device: str) -> tuple[str, str]:
    """Ranks with equal pools share their memory. On a Mac, Metal, MPS and the CPU all do."""
    return host, device if device.startswith("cuda") else "system"


def _free_bytes(memory: DeviceMemory) -> int:
    free = max(0, memory.limit_bytes - memory.held_bytes)
    return int(min(free, psutil.virtual_memory().available) if memory.is_unified else free)


def _device_memory(xp: Arrays) -> DeviceMemory:
    if xp.device.startswith("cuda"):
        cuda = sys.modules["torch"].cuda
        held, (free, total) = cuda.memory_reserved(xp.device), cuda.mem_get_info(xp.device)
        # On a Jetson, CUDA counts the page cache as taken.
        if cuda.get_device_properties(xp.device).is_integrated:
            return DeviceMemory(held, total, True)
        return DeviceMemory(held, held + free, False)
    if xp.device.startswith("mps"):
        mps = sys.modules["torch"].mps
        return DeviceMemory(mps.driver_allocated_memory(), mps.recommended_max_memory(), True)
    if xp.device == "gpu":
        mx = sys.modules["mlx.core"]
        held, info = mx.get_active_memory() + mx.get_cache_memory(), mx.device_info()
        if working_set := info.get("max_recommended_working_set_size"):
            return DeviceMemory(held, working_set, True)
        return DeviceMemory(held, held + info["free_memory"], False)  # MLX on CUDA.
    return DeviceMemory(psutil.Process().memory_info().rss, math.inf, True)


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
