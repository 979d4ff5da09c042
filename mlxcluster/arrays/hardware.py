"""What a device says of itself. The CPU is here, and each GPU is in its backend's `hardware.py`."""

import contextlib
import importlib
import math
import sys
from typing import NamedTuple, Protocol

import psutil


class DeviceMemory(NamedTuple):
    held_bytes: int  # By this process, with the freed buffers that its framework keeps.
    limit_bytes: float  # The most that the device would let it hold.
    is_unified: bool  # Whether it is the system's memory, which other programs use too.


class Hardware(Protocol):
    def product(self) -> str: ...
    def memory(self) -> DeviceMemory: ...

    def peak_bytes(self) -> int:
        """The most that this process has held there."""

    def use(self) -> dict[str, float]:
        """`device_memory_bytes` and `device_busy`, where known. Any thread may ask."""


class Cpu:
    def product(self) -> str:
        return "CPU"

    def memory(self) -> DeviceMemory:
        return DeviceMemory(psutil.Process().memory_info().rss, math.inf, True)

    def peak_bytes(self) -> int:
        if sys.platform == "win32":
            return psutil.Process().memory_info().peak_wset
        import resource

        unit_bytes = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes

    def use(self) -> dict[str, float]:
        return {}


def hardware_of(device: str) -> Hardware:
    module = _module_for(device)
    return importlib.import_module(module).gpu(device) if module else Cpu()


def device_use(device: str) -> dict[str, float]:
    """Nothing until the device's backend has loaded, since a monitor must not wait for that."""
    if _module_for(device) in sys.modules:
        with contextlib.suppress(Exception):  # Each driver and binding fails in its own way.
            return hardware_of(device).use()
    return {}


def _module_for(device: str) -> str | None:
    backend = {"gpu": "mlx", "cuda": "torch", "mps": "torch"}.get(device.partition(":")[0])
    return backend and f"mlxcluster.backends.{backend}.hardware"
