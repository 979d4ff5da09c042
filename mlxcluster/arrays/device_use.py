"""How much of its GPU a rank is using. Any thread may ask, and no framework is loaded for it."""

import contextlib
import sys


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
