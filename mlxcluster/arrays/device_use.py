"""How much of its GPU a rank is using. Any thread may ask, and no framework is loaded for it."""

import contextlib
import sys

import psutil


def device_use(device: str | None) -> dict[str, float]:
    """What the framework reports: nothing for a CPU, and the utilization only with NVML."""
    use: dict[str, float] = {}
    with contextlib.suppress(Exception):  # Each driver and binding fails in its own way.
        if device == "gpu":
            use["device_memory_bytes"] = sys.modules["mlx.core"].get_active_memory()
        elif device and device.startswith("mps"):
            use["device_memory_bytes"] = sys.modules["torch"].mps.current_allocated_memory()
        elif device and device.startswith("cuda"):
            use["device_memory_bytes"] = sys.modules["torch"].cuda.memory_allocated(device)
            use["device_busy"] = sys.modules["torch"].cuda.utilization(device) / 100
    return use


def peak_bytes(device: str) -> int:
    """The most that this process has held on a GPU, or else its peak resident size."""
    if device == "gpu":
        return sys.modules["mlx.core"].get_peak_memory()
    if device.startswith("mps"):  # It keeps no peak, but it does keep what was freed.
        return sys.modules["torch"].mps.driver_allocated_memory()
    if device.startswith("cuda"):
        return sys.modules["torch"].cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes
