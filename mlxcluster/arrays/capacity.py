"""How much a device can hold, and how fast it multiplies."""

import sys
import time
from collections.abc import Iterator

import numpy as np
import psutil

from mlxcluster.arrays.protocol import Arrays


def memory_bytes(xp: Arrays) -> int:
    """The memory that arrays may take in all, including what this process holds already."""
    if xp.device.startswith("cuda"):
        cuda = sys.modules["torch"].cuda
        free = cuda.mem_get_info(xp.device)[0]
        # A Jetson shares the system's memory, and CUDA counts the page cache as taken.
        if cuda.get_device_properties(xp.device).is_integrated:
            free = psutil.virtual_memory().available
        return free + cuda.memory_reserved(xp.device)
    if xp.device.startswith("mps"):
        return sys.modules["torch"].mps.recommended_max_memory()
    if xp.device == "gpu":
        info = sys.modules["mlx.core"].device_info()
        if limit := info.get("max_recommended_working_set_size") or info.get("total_memory"):
            return limit
    return psutil.virtual_memory().available + psutil.Process().memory_info().rss


def sustained_flops(xp: Arrays, n: int = 384, seconds: float = 0.2) -> float:
    """The mean float32 FLOP/s of matrix products over so many seconds.

    Not the best product's: one can slip in between other programs' time slices, which makes a busy
    machine look idle. The slowest is left out, since a single stall would outweigh the rest.
    """
    times, products, spent = _product_seconds(xp, n), 0, 0.0
    next(times)  # Warm-up.
    slowest = next(times)
    while spent < seconds:
        took = next(times)
        products, spent, slowest = products + 1, spent + min(took, slowest), max(took, slowest)
    return 2 * n**3 * products / spent


def _product_seconds(xp: Arrays, n: int) -> Iterator[float]:
    x = xp.asarray(np.ones((n, n), np.float32))
    while True:
        began = time.perf_counter()
        xp.to_host((x @ x)[0])
        yield time.perf_counter() - began
